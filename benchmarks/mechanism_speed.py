"""Time the mechanism analyses against the plain way to get the same numbers.

    python -m benchmarks.mechanism_speed [--shape 1.5b --dtype bfloat16]

`ratio` is the time to prefill each of a thought's prefixes anew, over the time on one cache. The
model has random weights and reads random tokens, so nothing is downloaded and neither side
tokenizes. The probes read an 8B model's worth of heads from the disk, in a process of their own.
"""

import argparse
import json
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from farl_models.batches import default_device
from farl_study.mechanism.auc import FOLDS, Floats, Prober
from farl_study.mechanism.audited import CachedModel
from farl_study.mechanism.heads import read_layer
from farl_study.results.mechanism import FEWEST_SHUFFLES

T = TypeVar("T")

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
HEADS = ("num_attention_heads", "num_key_value_heads")
SHAPES = {
    "small": (8, 512, 1536, 32_000, 8, 2),
    "1.5b": (28, 1536, 8960, 151_936, 12, 2),
    "3b": (36, 2048, 11_008, 128_256, 16, 4),
    "7b": (28, 3584, 18_944, 152_064, 28, 4),
}
# 30 steps of 50 tokens are the paper's mean response of about 1,500.
PROMPT_TOKENS, STEPS, STEP_TOKENS, STEM_TOKENS = 150, 30, 50, 9
LETTERS = [10, 11, 12, 13]
QUESTIONS, HEADS_PER_LAYER, HEAD_SIZE = 1000, 32, 128


def timed(work: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """The best of some runs. Each ends by copying its result to the CPU, so a GPU has finished."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


@torch.no_grad()
def prefill(model: PreTrainedModel, tokens: list[int]) -> torch.Tensor:
    inputs = torch.tensor([tokens], device=model.device)
    logits = model(input_ids=inputs, use_cache=False, logits_to_keep=1).logits[0, -1]
    scores: torch.Tensor = logits.float().log_softmax(-1)[LETTERS].cpu()
    return scores


def on_one_cache(cached: CachedModel, prefixes: list[list[int]]) -> torch.Tensor:
    cached.read(prefixes[-1])
    return cached.score(prefixes, LETTERS)


def time_model(shape: str, dtype: str, repeats: int) -> dict[str, float]:
    config = AutoConfig.for_model("qwen2", **dict(zip(SIZES + HEADS, SHAPES[shape], strict=True)))
    with default_device():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    text = torch.randint(config.vocab_size, (PROMPT_TOKENS + STEPS * STEP_TOKENS,)).tolist()
    stem = torch.randint(config.vocab_size, (STEM_TOKENS,)).tolist()
    prefixes = [text[: PROMPT_TOKENS + step * STEP_TOKENS] + stem for step in range(STEPS + 1)]
    prefill(model, prefixes[-1])

    anew, expected = timed(lambda: torch.stack([prefill(model, p) for p in prefixes]), repeats)
    cached, scores = timed(lambda: on_one_cache(CachedModel(model), prefixes), repeats)
    plain, _ = timed(lambda: prefill(model, prefixes[-1]), repeats)
    capturing, (heads, _) = timed(lambda: CachedModel(model).read_heads(prefixes[-1]), repeats)
    # Rounding alone separates the two sides, so in 16 bits each is also held against 32.
    exact = expected
    if model.dtype != torch.float32:
        exact = torch.stack([prefill(model.float(), prefix) for prefix in prefixes])
    return {
        "ratio": anew / cached,
        "anew_seconds": anew,
        "cached_seconds": cached,
        "score_difference": float((scores - expected).abs().max()),
        "cached_error_from_float32": float((scores - exact).abs().max()),
        "anew_error_from_float32": float((expected - exact).abs().max()),
        "capture_over_plain_pass": capturing / plain,
        "capture_kilobytes": heads.untyped_storage().nbytes() / 1e3,
    }


def write_heads(files: list[Path], labels: list[str], layers: int) -> None:
    """Correlated values, and a signal that runs from none to plain across each layer's heads."""
    rotation = torch.linalg.qr(torch.randn(HEAD_SIZE, HEAD_SIZE)).Q
    mixing = rotation * torch.arange(1, HEAD_SIZE + 1)[:, None] ** -0.5
    signal = torch.linspace(0, 2, HEADS_PER_LAYER)
    for file, label in zip(files, labels, strict=True):
        values = torch.randn(layers, HEADS_PER_LAYER, HEAD_SIZE)
        values[:, :, 0] += signal * (label == "poison")
        save_file({"heads": (values @ mixing).bfloat16()}, file)


def scikit_learn_auc(features: Floats, labels: NDArray[np.bool_], folds: NDArray[np.intp]) -> float:
    features, aucs = StandardScaler().fit_transform(features), []
    for held_out in (folds == fold for fold in range(FOLDS)):
        probe = LogisticRegression().fit(features[~held_out], labels[~held_out])
        aucs.append(roc_auc_score(labels[held_out], probe.decision_function(features[held_out])))
    return float(np.mean(aucs))


def time_probes(files: list[Path], labels: list[str], layers: int) -> dict[str, float]:
    """Ours also fits every shuffle, as `farl probe` does. The loop fits the true labels only."""

    def over_heads(auc: Callable[[Floats], float]) -> tuple[float, list[float]]:
        return timed(lambda: [auc(head) for at in range(layers) for head in read_layer(files, at)])

    # One block, since scikit-learn's AUC compares all questions.
    prober = Prober(labels, [""] * len(labels), 0, FEWEST_SHUFFLES)
    targets = np.array(labels) == "poison"
    ours, aucs = over_heads(lambda head: prober.auc(head)[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    theirs, expected = over_heads(lambda head: scikit_learn_auc(head, targets, prober.folds))
    return {
        "probe_ratio": theirs / ours,
        "probed_heads": len(aucs),
        "scikit_learn_seconds": theirs,
        "probe_seconds": ours,
        "probe_peak_gigabytes": peak / (1e9 if sys.platform == "darwin" else 1e6),
        "auc_difference": float(np.abs(np.subtract(aucs, expected)).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--repeats", type=int, default=3, help="of each of the model's timings")
    parser.add_argument("--layers", type=int, default=32, help="of 32 heads to probe, or 0")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    figures: dict[str, float] = {}
    if arguments.layers:
        labels = ["poison" if draw < 0.4 else "neither" for draw in torch.rand(QUESTIONS)]
        with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            files = [Path(folder, f"{row}.safetensors") for row in range(QUESTIONS)]
            write_heads(files, labels, arguments.layers)
            figures = pool.submit(time_probes, files, labels, arguments.layers).result()
    figures = time_model(arguments.shape, arguments.dtype, arguments.repeats) | figures
    setup = {"device": str(default_device()), "shape": arguments.shape, "dtype": arguments.dtype}
    print(json.dumps({name: float(f"{value:.4g}") for name, value in figures.items()} | setup))


if __name__ == "__main__":
    main()
