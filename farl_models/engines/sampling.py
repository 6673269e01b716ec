"""Drawing the next token, each request from a generator of its own."""

import random
from collections.abc import Sequence

import torch

from farl_core.errors import FarlError
from farl_core.protocol.engine import Continue

_NUCLEUS_GUESS = 256


def next_tokens(
    logits: torch.Tensor, settings: Continue, draws: Sequence[random.Random]
) -> torch.Tensor:
    """One token per row of `logits`. No global generator is read or advanced."""
    logits = logits.float()
    if logits.amax(-1).isnan().any():
        raise FarlError(
            "The model's logits are NaN. Its weights have diverged, or overflow in this "
            "precision: try bfloat16 or float32."
        )
    if settings.allowed:
        barred = torch.full_like(logits[0], -torch.inf)
        barred[list(settings.allowed)] = 0
        logits = logits + barred
    if settings.temperature == 0:
        return logits.argmax(-1)
    probabilities = (logits / settings.temperature).softmax(-1)
    vocabulary = probabilities.size(-1)
    # Sorting a whole vocabulary is slow, and the nucleus nearly always lies in its first few.
    top, tokens = probabilities.topk(min(settings.top_k or _NUCLEUS_GUESS, vocabulary))
    if settings.top_k:
        top = top / top.sum(-1, keepdim=True)
    elif (top.sum(-1) < settings.top_p).any():
        top, tokens = probabilities.sort(descending=True)
    kept = (top * (top.cumsum(-1) - top < settings.top_p)).cumsum(-1)
    points = torch.tensor([[draw.random()] for draw in draws], device=kept.device) * kept[:, -1:]
    return tokens.gather(-1, torch.searchsorted(kept, points)).squeeze(-1)
