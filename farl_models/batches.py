"""Running a batch: the device and its memory, padding, and the answers' log-probabilities."""

import gc
import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from operator import ne
from typing import Any, NamedTuple

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaForCausalLM

from farl_core.prompting.prompts import Example

# The keyword that takes the key-value cache. transformers renamed it within our version range.
CACHE = (
    "cache"
    if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters
    else "past_key_values"
)


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def free_memory(device: torch.device) -> int:
    """In bytes, with what torch holds for reuse."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    unclaimed = torch.cuda.mem_get_info(device)[0]
    # One call, where `memory_reserved` and `memory_allocated` would each sort every statistic.
    if not (stats := torch.cuda.memory_stats_as_nested_dict(device)):
        return unclaimed
    reserved, used = (
        stats[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "allocated")
    )
    return unclaimed + int(reserved - used)


def gpu_memory(device: torch.device) -> int | None:
    """In bytes, used or not."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def attention_for_any_shape() -> AbstractContextManager[None]:
    """All of torch's attention kernels but cuDNN's, which builds a graph for each new shape."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many tokens two texts have in common at their start."""
    shorter = min(len(first), len(second))
    return next(compress(range(shorter), map(ne, first, second)), shorter)


def left_pad(sequences: Sequence[Sequence[int]], device: torch.device) -> dict[str, torch.Tensor]:
    """Model inputs whose rows all end at the last position. The padding token is masked out."""

    def pad(rows: list[torch.Tensor]) -> torch.Tensor:
        return pad_sequence(rows, batch_first=True, padding_side="left").to(device)

    rows = [torch.tensor(sequence) for sequence in sequences]
    mask = pad([torch.ones_like(row) for row in rows])
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    return {"input_ids": pad(rows), "attention_mask": mask, "position_ids": positions}


def logits_at(
    model: torch.nn.Module, inputs: Mapping[str, Any], kept: torch.Tensor
) -> torch.Tensor:
    """The logits at the positions `kept`. A few models ignore them, and return every position.

    A number in their place would hand the output layer a slice that is not contiguous, for which
    torch copies that layer's whole matrix once for each row.
    """
    logits: torch.Tensor = model(**inputs, logits_to_keep=kept, use_cache=CACHE in inputs).logits
    return logits if logits.size(1) == len(kept) else logits[:, kept]


def last_logps(model: torch.nn.Module, inputs: Mapping[str, Any], count: int) -> torch.Tensor:
    """The next token's distribution at the last positions: batch x count x vocabulary."""
    kept = torch.arange(-count, 0, device=inputs["input_ids"].device)
    return logits_at(model, inputs, kept).float().log_softmax(-1)


class AnswerLogps(NamedTuple):
    """Both are batch x tokens. `mask` is true at each example's answer tokens."""

    logps: torch.Tensor
    mask: torch.Tensor


def answer_logps(
    model: torch.nn.Module, examples: Sequence[Example], device: torch.device
) -> AnswerLogps:
    """The log-probability of each answer token. Logits are computed for those positions only."""
    answers = left_pad([example.answer for example in examples], device)
    targets, mask = answers["input_ids"], answers["attention_mask"].bool()
    sequences = [example.context + example.answer[:-1] for example in examples]
    logps = last_logps(model, left_pad(sequences, device), targets.size(1))
    return AnswerLogps(logps.gather(-1, targets[..., None]).squeeze(-1), mask)
