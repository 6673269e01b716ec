"""Keeping a LongRoPE model, such as Phi-4-mini-reasoning, on one set of rotary factors.

transformers switches to the long factors once any row of a batch passes the original context, which
leaves cached keys on the short ones and makes one row's result depend on the others. vLLM uses the
long factors at every position if its context is longer than the original one, and otherwise, as by
default, the short ones. We use the long ones everywhere.
"""

from contextlib import ExitStack
from typing import Any

import torch
from transformers import PretrainedConfig

from farl_core.errors import FarlError

# This context holds two responses at the default budget, and a long prompt.
_AMPLE_CONTEXT = 16384


def least_context(config: PretrainedConfig) -> int:
    """The shortest context at which vLLM takes the long factors, or 0 for a model without them."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    is_long_rope = rope.get("rope_type") == "longrope"
    return int(rope["original_max_position_embeddings"]) + 1 if is_long_rope else 0


def check_long_factors(config: PretrainedConfig, context: int | None) -> None:
    """Refuse a vLLM on the short factors."""
    if context and context < (least := least_context(config)):
        ample = min(max(least, _AMPLE_CONTEXT), config.get_text_config().max_position_embeddings)
        raise FarlError(
            f"With a context of {context} tokens, vLLM runs this model on its short rotary "
            "factors, where poisons and the other engines use the long ones. "
            f"Give the engine max_model_len={ample}, or the server --max-model-len {ample}."
        )


def pin_long_factors(model: torch.nn.Module) -> ExitStack:
    """The model stays on the long factors until the result is closed."""
    hooks = ExitStack()
    for rotary in model.modules():
        if getattr(rotary, "rope_type", None) == "longrope":
            hooks.push(rotary.register_forward_pre_hook(_add_far_position, with_kwargs=True))
            hooks.push(rotary.register_forward_hook(_drop_far_position))
    return hooks


def _add_far_position(rotary: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    states, positions = args if len(args) == 2 else (args[0], kwargs["position_ids"])
    far = torch.full_like(positions[:, :1], rotary.config.max_position_embeddings)
    return (states, torch.cat([positions, far], dim=-1)), {}


def _drop_far_position(_: Any, __: Any, output: tuple[torch.Tensor, ...]) -> Any:
    return tuple(each[:, :-1] for each in output)
