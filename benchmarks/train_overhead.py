"""The time and peak memory of a FARL update, over those of a stock GRPOTrainer update.

    python benchmarks/train_overhead.py [--lora] [--runaway] [--size 7b]

Both sides train the same random Qwen2 with the paper's settings. They are handed the same rollouts,
as vLLM would hand them over, so generation is not timed. Lengths are log-normal, with a median of
600 tokens in a budget of 4,096, after prompts of 135. On a CPU, all three are divided by 8.

Each side has its own process, so that its memory is its own, and they take turns at each update.
`ratio` is the median of the paired ratios of wall time, with a 95% interval from `low` to `high`.
`cpu_ratio` is the same for CPU time, which other jobs on the machine disturb less. `weight_gap` is
the distance between the two sides' weights, over the distance that they moved. With `--method grpo`
it shows only rounding, and `--method stock` times stock GRPO against itself.
"""

import argparse
import json
import math
import os
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from multiprocessing import get_context
from threading import Barrier, BrokenBarrierError, Lock
from typing import Any, NamedTuple

import numpy as np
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
from workload import MEDIAN_RESPONSE, SPREAD

from farl_core.prompting.prompts import Wording
from farl_trl import FARLConfig, FARLTrainer

SHAPE = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# The larger two are the shapes of the R1-Distill-Qwen models.
SIZES = {
    "tiny": (512, 256, 1344, 2, 2, 1),
    "1.5b": (151936, 1536, 8960, 28, 12, 2),
    "7b": (152064, 3584, 18944, 28, 28, 4),
}
PROMPT, BUDGET, GROUP = 135, 4096, 8
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}<think>\n"
ON_GPU = torch.cuda.is_available()


class Measured(NamedTuple):
    """One side. `moved` is the change in the trained weights of its last layer."""

    seconds: list[float]
    cpu_seconds: list[float]
    peak_gb: float
    moved: np.ndarray


class StepTimer(TrainerCallback):
    def __init__(self, together: Barrier, turn: Lock) -> None:
        self.together = together
        self.seconds: list[float] = []
        self.cpu_seconds: list[float] = []
        self._turn = turn
        self._start = self._cpu_start = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.together.wait()
        # A side that has failed never gives its turn back, and breaks the barrier instead.
        while not self._turn.acquire(timeout=1):
            if self.together.broken:
                raise BrokenBarrierError
        self._start, self._cpu_start = now(), time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self._start)
        self.cpu_seconds.append(time.process_time() - self._cpu_start)
        self._turn.release()


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def save_model(folder: str, size: str) -> None:
    """Its tokenizer spells text in bytes, but for the marks of a thought and the answer's stem."""
    shape = dict(zip(SHAPE, SIZES[size], strict=True))
    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    whole = ["<think>\n", "\n</think>\n\n", Wording().stem_for(free_form=True).text]
    tokens += [f"Ġw{index}" for index in range(shape["vocab_size"] - len(tokens) - len(whole))]
    bpe = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.add_tokens(whole)
    PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="</s>",
        pad_token="</s>",
        unk_token="</s>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = Qwen2Config(**shape, eos_token_id=0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def varied_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A random model never answers, and tied rewards would leave no gradient."""
    return [float(sum(ids) % 2) for ids in completion_ids]


def rollouts(options: argparse.Namespace, prompts: list[str], trainer: Any) -> dict[str, Any]:
    """Random tokens, which depend on the step alone."""
    draws, tokenizer = random.Random(trainer.state.global_step), trainer.processing_class
    lengths = [draws.lognormvariate(math.log(MEDIAN_RESPONSE), SPREAD) for _ in prompts]
    if options.runaway:
        lengths[0] = BUDGET
    words, ending = range(257, len(tokenizer) - 3), tokenizer.encode("\n</think>\n\n</s>")
    sizes = [round(min(length, BUDGET) / options.shrink) - len(ending) for length in lengths]
    return {
        "prompt_ids": tokenizer(prompts)["input_ids"],
        "completion_ids": [draws.choices(words, k=size) + ending for size in sizes],
        "logprobs": None,
    }


def build_trainer(method: str, folder: str, options: argparse.Namespace) -> GRPOTrainer:
    paper = ("loss_type", "epsilon", "epsilon_high", "use_bias_correction_kl", "lr_scheduler_type")
    config = GRPOConfig(
        **{name: getattr(FARLConfig, name) for name in paper},
        output_dir=f"{folder}/{os.getpid()}",
        beta=options.beta,
        num_generations=GROUP,
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=options.prompts * GROUP // options.batch_size,
        max_completion_length=BUDGET // options.shrink,
        max_steps=options.steps + 1,
        learning_rate=1e-5,
        model_init_kwargs={"dtype": "bfloat16" if options.lora and ON_GPU else "float32"}
        | {"use_kernels": False},
        use_cpu=not ON_GPU,
        bf16=ON_GPU,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    numbers = [str(number) for number in range(options.prompts * config.max_steps)]
    prompts = [f"{each.zfill(PROMPT // options.shrink)}<think>\n" for each in numbers]
    # Rank 64 at the width of 7B, as in the recipe, and in proportion for a narrower model.
    rank = SIZES[options.size][1] * 64 // SIZES["7b"][1]
    parts = {
        "model": folder,
        "reward_funcs": varied_reward,
        "train_dataset": Dataset.from_dict({"prompt": prompts, "answer": numbers}),
        "processing_class": PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left"),
        "peft_config": LoraConfig(r=rank, target_modules="all-linear") if options.lora else None,
        "rollout_func": partial(rollouts, options),
    }
    if method == "stock":
        return GRPOTrainer(args=config, **parts)
    args = FARLConfig.from_grpo(config, method=method, answer_column="answer")
    return FARLTrainer(args=args, **parts)


def measure(method: str, folder: str, timer: StepTimer, options: argparse.Namespace) -> Measured:
    if not ON_GPU:
        torch.set_num_threads(1)
    trainer = build_trainer(method, folder, options)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(timer)
    layer = trainer.model.get_decoder().layers[-1]

    def weights() -> torch.Tensor:
        trained = (each for each in layer.parameters() if each.requires_grad)
        return torch.cat([each.detach().cpu().flatten() for each in trained])

    before = weights()
    trainer.train()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resident
    # The first step also allocates the optimizer's state and warms the kernels.
    moved = (weights() - before).numpy()
    return Measured(timer.seconds[1:], timer.cpu_seconds[1:], peak / 1e9, moved)


def side_by_side(sides: list[str], folder: str, options: argparse.Namespace) -> list[Measured]:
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
    """The median, since a step in which another job took the core is far off."""
    ratios = [second / first for first, second in zip(stock, ours, strict=True)]
    low, high = quantile_test(ratios).confidence_interval()
    return {"ratio": statistics.median(ratios), "low": float(low), "high": float(high)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1.5b" if ON_GPU else "tiny")
    parser.add_argument("--method", choices=("farl", "grpo", "stock"), default="farl")
    parser.add_argument("--lora", action="store_true", help="train an adapter")
    parser.add_argument("--runaway", action="store_true", help="one rollout uses the whole budget")
    parser.add_argument(
        "--beta", type=float, default=FARLConfig.beta, help="the KL penalty's weight"
    )
    parser.add_argument("--prompts", type=int, default=8, help="in each update")
    parser.add_argument("--batch-size", type=int, default=8, help="rollouts in a pass")
    parser.add_argument(
        "--shrink", type=int, default=1 if ON_GPU else 8, help="divides all lengths"
    )
    parser.add_argument("--steps", type=int, default=6, help="timed, after one that is not")
    options = parser.parse_args()
    if options.steps < 6:
        parser.error("--steps must be 6 or more, for an interval.")
    if torch.cuda.device_count() > 1:
        parser.error("This times one GPU. Choose it, as in CUDA_VISIBLE_DEVICES=0.")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, options.size)
        sides = ["stock", options.method]
        stock, ours = side_by_side(sides, folder, options)
    for name, side in zip(sides, (stock, ours), strict=True):
        seconds = " ".join(f"{each:.2f}" for each in side.seconds)
        print(f"{name}: {seconds} s, {side.peak_gb:.2f} GB")
    result = paired_ratio(stock.seconds, ours.seconds) | {
        "cpu_ratio": paired_ratio(stock.cpu_seconds, ours.cpu_seconds)["ratio"],
        "weight_gap": float(np.linalg.norm(ours.moved - stock.moved) / np.linalg.norm(stock.moved)),
        "memory_ratio": ours.peak_gb / stock.peak_gb,
        "grpo_seconds": statistics.median(stock.seconds),
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
    }
    print(json.dumps(result | vars(options)))


if __name__ == "__main__":
    main()
