"""Keeping a LongRoPE model, such as Phi-4-mini-reasoning, on one set of rotary factors.

transformers switches to the long factors once any row of a batch passes the original context, which
leaves cached keys on the short ones and makes one row's result depend on the others. vLLM uses the
long factors at every position. So do we.
"""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


def long_rope_modules(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if getattr(each, "rope_type", None) == "longrope"]


def pin_long_factors(rotary: Any) -> list[RemovableHandle]:
    """Show the module one position past the threshold, and drop that position from its result."""

    def extend(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        states, positions = args if len(args) == 2 else (args[0], kwargs["position_ids"])
        far = torch.full_like(positions[:, :1], rotary.config.max_position_embeddings)
        return (states, torch.cat([positions, far], dim=-1)), {}

    return [
        rotary.register_forward_pre_hook(extend, with_kwargs=True),
        rotary.register_forward_hook(lambda *call: tuple(each[:, :-1] for each in call[-1])),
    ]
