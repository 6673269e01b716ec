"""Padded batches, and the log-probabilities of the answers in them."""

import inspect
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaForCausalLM

from farl_core.prompts import Example

# The keyword that takes the key-value cache. transformers renamed it within our version range.
CACHE = (
    "cache"
    if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters
    else "past_key_values"
)


def left_pad(sequences: Sequence[Sequence[int]], device: torch.device) -> dict[str, torch.Tensor]:
    """Model inputs whose rows all end at the last position. The padding token is masked out."""

    def pad(rows: list[torch.Tensor]) -> torch.Tensor:
        return pad_sequence(rows, batch_first=True, padding_side="left").to(device)

    rows = [torch.tensor(sequence) for sequence in sequences]
    mask = pad([torch.ones_like(row) for row in rows])
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    return {"input_ids": pad(rows), "attention_mask": mask, "position_ids": positions}


class AnswerLogps(NamedTuple):
    """Both are batch x tokens. `mask` is true at each example's answer tokens."""

    logps: torch.Tensor
    mask: torch.Tensor


def answer_logps(
    model: torch.nn.Module, examples: Sequence[Example], device: torch.device
) -> AnswerLogps:
    """The log-probability of each answer token. Logits are computed for those positions only."""
    inputs = left_pad([example.context + example.answer for example in examples], device)
    lengths = torch.tensor([len(example.answer) for example in examples], device=device)
    width = max(len(example.answer) for example in examples)
    logits = model(**inputs, logits_to_keep=width + 1, use_cache=False).logits[:, -width - 1 : -1]
    targets = inputs["input_ids"][:, -width:, None]
    logps = logits.float().log_softmax(-1).gather(-1, targets).squeeze(-1)
    return AnswerLogps(logps, torch.arange(width, device=device) >= width - lengths[:, None])
