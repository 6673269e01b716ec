"""Forward passes on one key-value cache, which score letters, and read or replace heads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from transformers import DynamicCache, PreTrainedModel

from farl_core.errors import FarlError
from farl_models.batches import CACHE, shared_length

ARCHITECTURES = ("llama", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3")
# Bounds the mask and the logits of one pass, however many steps a thought has.
_TEXTS_PER_PASS = 64


class CachedModel:
    """A model, with the keys and values of the one text that it last read."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    def read(self, tokens: Sequence[int]) -> torch.Tensor:
        """Start a new cache with this text, and return its last token's final hidden state."""
        # Without a config, the cache keeps the tokens that have left a sliding window.
        self._cache, self._tokens = DynamicCache(), tokens
        return self._pass(torch.tensor(tokens, device=self.model.device))[-1]

    @torch.no_grad()
    def logprobs(self, states: torch.Tensor, candidates: list[int]) -> torch.Tensor:
        """From final hidden states, the log-probability of each candidate as the next token."""
        logits = self.model.get_output_embeddings()(states)
        return _require_finite(logits.float().log_softmax(-1)[..., candidates]).cpu()

    def score(self, texts: Sequence[list[int]], candidates: list[int]) -> torch.Tensor:
        """Texts x candidates, for texts that each branch off the one that was last read."""
        starts = range(0, len(texts), _TEXTS_PER_PASS)
        passes = (self._read_branches(texts[start : start + _TEXTS_PER_PASS]) for start in starts)
        return torch.cat([self.logprobs(states, candidates) for states in passes])

    def read_heads(self, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The last token's heads (layers x heads x values), and its final hidden state."""
        layers: list[torch.Tensor] = []
        # Cloned, since a view would keep every position in memory.
        with self._hooked_heads(lambda _, heads: layers.append(heads[-1].clone())):
            state = self.read(tokens)
        return _require_finite(torch.stack(layers)).cpu(), state

    def patched_scores(
        self, tokens: list[int], candidates: list[int], donor: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor:
        """Patches x candidates. `chosen` (patches x layers x heads) marks what `donor` replaces."""
        donor, chosen = donor.to(self.model.device), chosen.to(self.model.device)

        def replace(layer: int, heads: torch.Tensor) -> torch.Tensor:
            return torch.where(chosen[:, layer, :, None], donor[layer].to(heads.dtype), heads)

        self.read(tokens)
        with self._hooked_heads(replace):
            return self.score([tokens] * len(chosen), candidates)

    def hidden_states(self, tokens: list[int], depth: int) -> torch.Tensor:
        """The residual stream after `depth` layers."""
        kept: list[torch.Tensor] = []
        layer = self.model.get_decoder().layers[depth - 1]
        with layer.register_forward_hook(lambda _, __, output: kept.append(output[0])):
            self.read(tokens)
        return _require_finite(kept[0].float())

    @contextmanager
    def _hooked_heads(
        self, hook: Callable[[int, torch.Tensor], torch.Tensor | None]
    ) -> Iterator[None]:
        """`hook` gets a layer's index and its tokens x heads x values, and may return others."""
        config = self.model.config

        def before(layer: int, _: object, inputs: tuple[torch.Tensor]) -> torch.Tensor | None:
            replaced = hook(layer, inputs[0][0].unflatten(-1, (config.num_attention_heads, -1)))
            return None if replaced is None else replaced.flatten(-2)[None]

        with ExitStack() as hooks:
            for index, layer in enumerate(self.model.get_decoder().layers):
                # The input of the attention's output projection is the heads, side by side.
                output = getattr(
                    layer.self_attn, "dense" if config.model_type == "phi" else "o_proj"
                )
                hooks.enter_context(output.register_forward_pre_hook(partial(before, index)))
            yield

    def _read_branches(self, texts: Sequence[list[int]]) -> torch.Tensor:
        """Each text's last state. The branches lie end to end in one pass, masked from each other.

        Forks are found in tokens, not text, since `.` and a blank line may merge into one token.
        """
        rows = []
        for branch, text in enumerate(texts):
            fork = shared_length(self._tokens, text[:-1])
            rows += [(text[at], at, fork, branch) for at in range(fork, len(text))]
        tokens, positions, forks, branches = torch.tensor(rows, device=self.model.device).T
        trunk = torch.arange(len(self._tokens), device=self.model.device)
        distances = positions[:, None] - torch.cat([trunk, positions])
        related = torch.cat([trunk < forks[:, None], branches == branches[:, None]], dim=1)
        masks = self._masks(related & (distances >= 0), distances)
        states = self._pass(tokens, position_ids=positions[None], attention_mask=masks)
        self._cache.crop(-len(tokens))
        return states[branches.bincount().cumsum(0) - 1]

    @torch.no_grad()
    def _pass(self, tokens: torch.Tensor, **inputs: object) -> torch.Tensor:
        inputs |= {"input_ids": tokens[None], CACHE: self._cache, "use_cache": True}
        states: torch.Tensor = self.model.get_decoder()(**inputs).last_hidden_state[0]
        return states

    def _masks(
        self, visible: torch.Tensor, distances: torch.Tensor
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        """transformers applies no sliding window to a four-dimensional mask, so this does."""
        config, dtype = self.model.config, self.model.dtype

        def additive(allowed: torch.Tensor) -> torch.Tensor:
            return torch.where(allowed, 0, torch.finfo(dtype).min).to(dtype)[None, None]

        # Some checkpoints set `sliding_window` although their architecture ignores it.
        window = hasattr(type(config), "sliding_window") and config.sliding_window
        if not window:
            return additive(visible)
        windowed = additive(visible & (distances < window))
        if config.model_type in ("qwen2", "qwen3", "smollm3"):
            return {"full_attention": additive(visible), "sliding_attention": windowed}
        return windowed


def _require_finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise FarlError(
            "The model's activations are not finite. Its weights have diverged, or overflow in "
            "this precision: audit it with --dtype bfloat16 or float32."
        )
    return values
