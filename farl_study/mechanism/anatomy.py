"""Where a model's heads are, and hooks that read or replace them for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from farl_core.errors import FarlError

# The name of the attention's output projection, whose input is the heads side by side.
_OUTPUT_PROJECTION = {
    "llama": "o_proj",
    "phi": "dense",
    "phi3": "o_proj",
    "qwen2": "o_proj",
    "qwen3": "o_proj",
    "qwen3_moe": "o_proj",
}


@dataclass(frozen=True)
class Anatomy:
    """`heads` counts query heads: those that share keys and values still have outputs apart."""

    layers: int
    heads: int
    head_size: int

    @classmethod
    def of(cls, config: Any) -> "Anatomy":
        check_supported(config.model_type)
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(config.num_hidden_layers, heads, size)


def check_supported(architecture: str) -> None:
    if architecture not in _OUTPUT_PROJECTION:
        raise FarlError(
            f"The model's architecture is {architecture}, and FARL can look inside these only: "
            f"{', '.join(_OUTPUT_PROJECTION)}. The audit's own figures do not depend on this."
        )


@contextmanager
def _hooked_heads(
    model: Any, hook: Callable[[int, torch.Tensor], torch.Tensor | None]
) -> Iterator[None]:
    """`hook` gets a layer's index and its tokens x heads x values, and may return others."""
    anatomy = Anatomy.of(model.config)

    def before_projection(layer: int, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor | None:
        [sequence] = inputs[0]
        replaced = hook(layer, sequence.unflatten(-1, (anatomy.heads, anatomy.head_size)))
        return None if replaced is None else replaced.flatten(-2)[None]

    with ExitStack() as hooks:
        for index, layer in enumerate(model.get_decoder().layers):
            projection = getattr(layer.self_attn, _OUTPUT_PROJECTION[model.config.model_type])
            hook_here = partial(before_projection, index)
            hooks.enter_context(projection.register_forward_pre_hook(hook_here))
        yield


@torch.no_grad()
def read_heads(model: Any, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """From one pass, the last token's heads (layers x heads x values) and its logits."""
    layers: list[torch.Tensor] = []
    # A view would keep every position alive.
    with _hooked_heads(model, lambda _, heads: layers.append(heads[-1].clone())):
        inputs = torch.tensor([tokens], device=model.device)
        logits = model(input_ids=inputs, use_cache=False, logits_to_keep=1).logits
    return require_finite(torch.stack(layers)).cpu(), require_finite(logits[0, -1]).cpu()


@contextmanager
def replacing_heads(model: Any, donor: torch.Tensor, chosen: torch.Tensor) -> Iterator[None]:
    """Give the `chosen` heads (tokens x layers x heads, boolean) the values of `donor`."""
    donor, chosen = donor.to(model.device), chosen.to(model.device)

    def replace(layer: int, heads: torch.Tensor) -> torch.Tensor:
        return torch.where(chosen[:, layer, :, None], donor[layer].to(heads.dtype), heads)

    with _hooked_heads(model, replace):
        yield


@torch.no_grad()
def hidden_states(model: Any, tokens: list[int], depth: int) -> torch.Tensor:
    """The residual stream after `depth` layers, as tokens x width. No other layer's is kept."""
    kept: list[torch.Tensor] = []
    layer = model.get_decoder().layers[depth - 1]
    with layer.register_forward_hook(lambda _, __, output: kept.append(output[0])):
        inputs = torch.tensor([tokens], device=model.device)
        model(input_ids=inputs, use_cache=False, logits_to_keep=1)
    return require_finite(kept[0].float())


def require_finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise FarlError(
            "The model's activations are not finite. Its weights have diverged, or overflow in "
            "this precision: audit it with --dtype bfloat16 or float32."
        )
    return values
