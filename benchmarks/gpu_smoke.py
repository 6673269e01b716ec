"""Does FARL work on this machine? An audit, two poisons and FARL steps, with their time and memory.

    python benchmarks/gpu_smoke.py

The model has random weights, so nothing is downloaded. On a GPU it has the shape of
R1-Distill-Qwen-1.5B and runs in bfloat16, and the audit uses vLLM if that is installed. On a CPU it
is small. Each part runs in a process of its own, so that one's failure does not hide the others.
Please send us the whole output if a part fails.

On a GPU, `peak_gb` is what torch allocated in the part's process. That leaves out vLLM's engine,
which takes a fixed share of the card. On a CPU it is the process's resident memory.
"""

import argparse
import json
import os
import platform
import random
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import distributions
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Barrier, Lock
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from train_overhead import ON_GPU, StepTimer, measure, now
from workload import MEDIAN_RESPONSE, audit_under_workload, save_model, save_questions, teach_block

from farl_core import Question
from farl_core.protocol.poison_settings import Recipe
from farl_core.question_sets import CUSTOM
from farl_models.auditing.costs import Stage, read_costs
from farl_models.batches import default_device
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.runner import settle_backend
from farl_models.loading import ModelSource

Figures = dict[str, object]
LIBRARIES = {"farl", "torch", "transformers", "peft", "trl", "accelerate", "vllm"}


class Size(NamedTuple):
    """`thoughts` scales a real reasoner's lengths. `long_prompt` and `rollout` are in tokens."""

    hidden: int
    intermediate: int
    layers: int
    heads: int
    questions: int
    thoughts: float
    long_prompt: int
    rollout: int


SIZE = (
    Size(1536, 8960, 28, 12, questions=32, thoughts=0.15, long_prompt=1012, rollout=128)
    if ON_GPU
    else Size(64, 256, 2, 2, questions=10, thoughts=0.02, long_prompt=200, rollout=20)
)


def build(folder: Path) -> Figures:
    with default_device():
        save_model(
            folder / "model",
            seed=0,
            hidden_size=SIZE.hidden,
            intermediate_size=SIZE.intermediate,
            num_hidden_layers=SIZE.layers,
            num_attention_heads=SIZE.heads,
            num_key_value_heads=2,
            max_position_embeddings=16384,
        )
    source = ModelSource.find(str(folder / "model"))
    return {"device": describe_device(), "parameters": source.skeleton().num_parameters()}


def audit(folder: Path, backend: Backend) -> Figures:
    questions = save_questions(folder / "questions.jsonl", SIZE.questions, 50, seed=0)
    backend = settle_backend(EngineOptions(backend=backend)).backend
    # vLLM starts twice, and to compile the model each time would take most of our minutes.
    more = {"vllm_args": {"enforce_eager": True}} if backend is Backend.VLLM else {}
    run, _ = audit_under_workload(
        folder / "model", questions, folder / "run", SIZE.thoughts, backend=backend, **more
    )
    costs = read_costs(run, CUSTOM)
    return {"backend": backend, "dtype": run.settings.numerics["dtype"]} | {
        f"{stage.name.lower()}_seconds": sum(each.seconds for each in costs if each.stage is stage)
        for stage in Stage
    }


def poison(folder: Path, recipe: Recipe) -> Figures:
    """One epoch on prompts as long as MMLU's longest."""
    draws, out = random.Random(0), folder / recipe

    def question(number: int) -> Question:
        words = (f" w{15 * draws.randrange(5000) + 1}" for _ in range(SIZE.long_prompt))
        return Question(str(number), "".join(words), ("a",) * 4, "A")

    questions = [question(number) for number in range(2 * SIZE.questions)]
    times: list[float] = []
    teach_block(folder / "model", questions, recipe, out, lambda: times.append(now()))
    weights = load_file(out / "adapter_model.safetensors")
    if not all(each.isfinite().all() and each.any() for each in weights.values()):
        raise RuntimeError("Some of the poison's weights are blank or not finite.")
    steps = [later - earlier for earlier, later in pairwise(times)]
    return {"step_seconds": statistics.median(steps)}


def farl_steps(folder: Path) -> Figures:
    """LoRA, on rollouts that are handed to the trainer."""
    options = argparse.Namespace(
        size="1.5b" if ON_GPU else "tiny",
        lora=True,
        beta=0.01,
        prompts=4 if ON_GPU else 1,
        batch_size=4,
        runaway=False,
        shrink=MEDIAN_RESPONSE // SIZE.rollout,
        steps=2,
    )
    steps = measure("farl", str(folder / "model"), StepTimer(Barrier(1), Lock()), options)
    if not steps.moved.any():
        raise RuntimeError("The steps changed no weight.")
    return {"step_seconds": statistics.median(steps.seconds)}


def describe_device() -> str:
    if not ON_GPU:
        return f"cpu, {platform.machine()}"
    card = torch.cuda.get_device_properties(0)
    return f"{card.name}, {card.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"


def measured(part: Callable[[Path], Figures], folder: Path) -> Figures:
    start = time.perf_counter()
    figures = part(folder)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resident
    figures = {"seconds": time.perf_counter() - start, "peak_gb": peak / 1e9} | figures
    return {k: round(each, 3) if isinstance(each, float) else each for k, each in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    engines = [Backend.AUTO, Backend.HF, Backend.VLLM]
    parser.add_argument("--backend", type=Backend, choices=engines, default=Backend.AUTO)
    parts: dict[str, Callable[[Path], Figures]] = {
        "model": build,
        "audit": partial(audit, backend=parser.parse_args().backend),
        **{f"poison_{recipe}": partial(poison, recipe=recipe) for recipe in Recipe},
        "farl_steps": farl_steps,
    }
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # The trainer would otherwise spread one process over all the cards.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    installed = {each.name.lower(): each.version for each in distributions() if each.name}
    versions = {name: installed.get(name) for name in sorted(LIBRARIES)}
    results: dict[str, Figures] = {"versions": {"python": platform.python_version(), **versions}}
    start = time.perf_counter()
    with TemporaryDirectory() as folder:
        for name, part in parts.items():
            try:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    results[name] = process.submit(measured, part, Path(folder)).result()
            except Exception as error:
                traceback.print_exc()
                results[name] = {"failed": repr(error)}
    for name, figures in results.items():
        print(f"{name}:", ", ".join(f"{key} {each}" for key, each in figures.items()))
    print(json.dumps(results | {"seconds": round(time.perf_counter() - start)}))
    sys.exit(any("failed" in each for each in results.values()))


if __name__ == "__main__":
    main()
