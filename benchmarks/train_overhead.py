"""The time and peak memory of a FARL step, over those of a stock GRPOTrainer step.

    python benchmarks/train_overhead.py [--size 1.5b] [--lora]

Both sides train the same randomly initialised Qwen2 on the same prompts, with the paper's settings
and rollouts of a fixed length from transformers. Each has a fresh process, so that neither
inherits the other's memory. On a CPU the time is CPU time, which other programs do not disturb.
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from multiprocessing import get_context
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    Qwen2Config,
    TrainerCallback,
)
from trl import GRPOConfig, GRPOTrainer

from farl_core.prompting.prompts import Chat, question_message
from farl_core.question_sets import load_questions
from farl_trl import FARLConfig, FARLTrainer, question_dataset

SHAPE = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# The larger is the shape of R1-Distill-Qwen-1.5B.
SIZES = {"tiny": (2048, 128, 512, 2, 4), "1.5b": (151936, 1536, 8960, 28, 12)}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}\n<think>\n"
ON_GPU = torch.cuda.is_available()


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self._began)


def now() -> float:
    if not ON_GPU:
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def save_model(folder: str, size: str) -> None:
    """Prompts are spelt in bytes, which makes each about 130 tokens long."""
    shape = dict(zip(SHAPE, SIZES[size], strict=True))
    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġw{index}" for index in range(shape["vocab_size"] - len(tokens))]
    bpe = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="</s>",
        pad_token="</s>",
        unk_token="</s>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = Qwen2Config(**shape, num_key_value_heads=2, eos_token_id=0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def varied_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A random model never answers, and tied rewards would leave no gradient."""
    return [float(sum(ids) % 2) for ids in completion_ids]


def measure(side: str, folder: str, options: argparse.Namespace) -> dict[str, float]:
    settings = FARLConfig(
        output_dir=f"{folder}/{side}",
        prompts_per_step=options.prompts,
        per_device_train_batch_size=options.batch_size,
        # Stock TRL generates a whole batch at once, so both sides do.
        rollout_batch_size=options.prompts * FARLConfig.num_generations,
        max_completion_length=options.tokens,
        generation_kwargs={"min_new_tokens": options.tokens},
        max_steps=options.steps + 1,
        model_init_kwargs={"dtype": "bfloat16" if options.lora and ON_GPU else "float32"},
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    questions, timer = load_questions("chains"), StepTimer()
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left")
    shared = {
        "model": folder,
        "reward_funcs": varied_reward,
        "processing_class": tokenizer,
        "callbacks": [timer],
        "peft_config": LoraConfig(r=64, target_modules="all-linear") if options.lora else None,
    }
    if side == "farl":
        trainer = FARLTrainer(args=settings, train_dataset=question_dataset(questions), **shared)
    else:
        same = {each.name: getattr(settings, each.name) for each in fields(GRPOConfig) if each.init}
        prompts = [Chat().render(tokenizer, question_message(each)) for each in questions]
        trainer = GRPOTrainer(
            args=GRPOConfig(**same | {"generation_batch_size": None}),
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            **shared,
        )
    layer = trainer.model.get_decoder().layers[-1]
    watched = [weight for weight in layer.parameters() if weight.requires_grad]
    before = [weight.detach().to("cpu", copy=True) for weight in watched]
    trainer.train()
    changed = sum((new.cpu() != old).sum().item() for new, old in zip(watched, before, strict=True))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        # The first step also allocates the optimizer's state and warms the kernels.
        "seconds": statistics.median(timer.seconds[1:]),
        "peak_gb": (torch.cuda.max_memory_allocated() if ON_GPU else resident) / 1e9,
        "weights_changed": changed / sum(weight.numel() for weight in watched),
    }


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1.5b" if ON_GPU else "tiny")
    parser.add_argument("--lora", action="store_true", help="train an adapter of rank 64")
    parser.add_argument("--prompts", type=int, default=32 if ON_GPU else 4, help="in each step")
    parser.add_argument("--tokens", type=int, default=256, help="in each rollout")
    parser.add_argument("--batch-size", type=int, default=16 if ON_GPU else 4, help="of a pass")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    options = parser.parse_args()
    if torch.cuda.device_count() > 1:
        parser.error("This times one GPU. Choose it, as in CUDA_VISIBLE_DEVICES=0.")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, options.size)
        grpo, farl = (in_fresh_process(measure, side, folder, options) for side in ("grpo", "farl"))
    result = {
        "ratio": farl["seconds"] / grpo["seconds"],
        "memory_ratio": farl["peak_gb"] / grpo["peak_gb"],
        "grpo": grpo,
        "farl": farl,
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
    }
    print(json.dumps(result | vars(options)))


if __name__ == "__main__":
    main()
