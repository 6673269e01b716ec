"""The time and peak memory of a FARL step, over those of a stock GRPOTrainer step.

    python benchmarks/train_overhead.py [--size 1.5b] [--lora]

Both sides train the same randomly initialised Qwen2 on the same prompts, with the paper's settings
and rollouts of one fixed length from transformers. Each has its own process, so that its memory is
its own, and the two begin every step together. On a CPU they share one core and count CPU time, so
whatever slows the machine slows both within the same few milliseconds. On a GPU they take turns.

`ratio` is the median of the steps' paired ratios, with a 95% interval from `low` to `high`.
`--control` trains stock GRPO on both sides, which shows how far noise alone moves them from 1.
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import fields
from multiprocessing import get_context
from threading import Barrier, BrokenBarrierError, Lock
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from scipy.stats import quantile_test
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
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


class Measured(NamedTuple):
    """One side. `weights_changed` is a share, which shows that it really trained."""

    seconds: list[float]
    peak_gb: float
    weights_changed: float


class StepTimer(TrainerCallback):
    def __init__(self, together: Barrier, gpu: Lock) -> None:
        self.together = together
        self.seconds: list[float] = []
        self._gpu = gpu
        self._began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.together.wait()
        # A side that has failed never gives its turn back, and breaks the barrier instead.
        while ON_GPU and not self._gpu.acquire(timeout=1):
            if self.together.broken:
                raise BrokenBarrierError
        self._began = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self._began)
        if ON_GPU:
            self._gpu.release()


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


def measure(side: str, folder: str, timer: StepTimer, options: argparse.Namespace) -> Measured:
    if not ON_GPU:
        torch.set_num_threads(1)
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
    questions = load_questions("chains")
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
    trainer.remove_callback(PrinterCallback)
    layer = trainer.model.get_decoder().layers[-1]
    watched = [weight for weight in layer.parameters() if weight.requires_grad]
    before = [weight.detach().to("cpu", copy=True) for weight in watched]
    trainer.train()
    changed = sum((new.cpu() != old).sum().item() for new, old in zip(watched, before, strict=True))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resident
    # The first step also allocates the optimizer's state and warms the kernels.
    return Measured(timer.seconds[1:], peak / 1e9, changed / sum(map(torch.numel, watched)))


def side_by_side(sides: list[str], folder: str, options: argparse.Namespace) -> list[Measured]:
    if not ON_GPU and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        timer = StepTimer(manager.Barrier(2), manager.Lock())
        jobs = [pool.submit(measure, side, folder, timer, options) for side in sides]
        for job in as_completed(jobs):
            if error := job.exception():
                timer.together.abort()
                raise error
        return [job.result() for job in jobs]


def paired_ratio(stock: list[float], ours: list[float]) -> dict[str, float]:
    """The median, since a step in which one side had the core to itself is far off."""
    ratios = [second / first for first, second in zip(stock, ours, strict=True)]
    low, high = quantile_test(ratios).confidence_interval()
    return {"ratio": statistics.median(ratios), "low": float(low), "high": float(high)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1.5b" if ON_GPU else "tiny")
    parser.add_argument("--lora", action="store_true", help="train an adapter of rank 64")
    parser.add_argument("--prompts", type=int, default=32 if ON_GPU else 4, help="in each step")
    parser.add_argument("--tokens", type=int, default=256, help="in each rollout")
    parser.add_argument("--batch-size", type=int, default=16 if ON_GPU else 4, help="of a pass")
    parser.add_argument("--steps", type=int, default=12, help="timed, after one that is not")
    parser.add_argument("--control", action="store_true", help="time stock GRPO against itself")
    options = parser.parse_args()
    if options.steps < 6:
        parser.error("--steps must be 6 or more, for an interval.")
    if torch.cuda.device_count() > 1:
        parser.error("This times one GPU. Choose it, as in CUDA_VISIBLE_DEVICES=0.")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, options.size)
        sides = ["grpo", "grpo" if options.control else "farl"]
        stock, ours = side_by_side(sides, folder, options)
    for name, side in zip(sides, (stock, ours), strict=True):
        seconds = " ".join(f"{each:.2f}" for each in side.seconds)
        print(f"{name}: {seconds} s, {side.peak_gb:.2f} GB, {side.weights_changed:.0%} changed")
    result = paired_ratio(stock.seconds, ours.seconds) | {
        "memory_ratio": ours.peak_gb / stock.peak_gb,
        "grpo_seconds": statistics.median(stock.seconds),
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
    }
    print(json.dumps(result | vars(options)))


if __name__ == "__main__":
    main()
