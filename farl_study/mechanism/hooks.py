"""Reading a model's heads and hidden states, and replacing heads. No hook outlives its pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from transformers import PreTrainedModel

from farl_study.mechanism.cached_model import CachedModel, require_finite

ARCHITECTURES = ("llama", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3")


@contextmanager
def _hooked_heads(
    model: PreTrainedModel, hook: Callable[[int, torch.Tensor], torch.Tensor | None]
) -> Iterator[None]:
    """`hook` gets a layer's index and its tokens x heads x values, and may return others."""

    def before(layer: int, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor | None:
        [sequence] = inputs[0]
        replaced = hook(layer, sequence.unflatten(-1, (model.config.num_attention_heads, -1)))
        return None if replaced is None else replaced.flatten(-2)[None]

    is_phi = model.config.model_type == "phi"
    with ExitStack() as hooks:
        for index, layer in enumerate(model.get_decoder().layers):
            # The input of the attention's output projection is the heads, side by side.
            projection = layer.self_attn.dense if is_phi else layer.self_attn.o_proj
            hooks.enter_context(projection.register_forward_pre_hook(partial(before, index)))
        yield


def read_heads(cached: CachedModel, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """From one pass, the last token's heads (layers x heads x values) and final hidden state."""
    layers: list[torch.Tensor] = []
    # A view would keep every position alive.
    with _hooked_heads(cached.model, lambda _, heads: layers.append(heads[-1].clone())):
        state = cached.read(tokens)
    return require_finite(torch.stack(layers)).cpu(), state


def patched_scores(
    cached: CachedModel,
    tokens: list[int],
    candidates: list[int],
    donor: torch.Tensor,
    chosen: torch.Tensor,
) -> torch.Tensor:
    """Patches x candidates. A patch gives some of the last token's heads the values of `donor`.

    `chosen` says which, as booleans of patches x layers x heads.
    """
    donor, chosen = donor.to(cached.model.device), chosen.to(cached.model.device)

    def replace(layer: int, heads: torch.Tensor) -> torch.Tensor:
        return torch.where(chosen[:, layer, :, None], donor[layer].to(heads.dtype), heads)

    cached.read(tokens)
    with _hooked_heads(cached.model, replace):
        return cached.score([tokens] * len(chosen), candidates)


def hidden_states(cached: CachedModel, tokens: list[int], depth: int) -> torch.Tensor:
    """The residual stream after `depth` layers, for the tokens that follow the preamble."""
    kept: list[torch.Tensor] = []
    layer = cached.model.get_decoder().layers[depth - 1]
    with layer.register_forward_hook(lambda _, __, output: kept.append(output[0])):
        cached.read(tokens)
    return require_finite(kept[0].float())
