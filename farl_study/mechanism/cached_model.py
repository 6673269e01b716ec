"""Passes through a model that compute no token twice, and no logits that nobody reads."""

from collections.abc import Sequence

import torch
from transformers import DynamicCache, PreTrainedModel

from farl_core.errors import FarlError
from farl_models.batches import CACHE, shared_length

# Bounds the mask and the logits of one pass, however many steps a thought has.
_TEXTS_PER_PASS = 64


class CachedModel:
    """A model, with the keys and values of the text that it last read.

    The `preamble` with which all prompts begin, such as a system message, is read only once.
    Nothing more carries over from one text to the next, so their order changes no rounding.
    """

    def __init__(self, model: PreTrainedModel, preamble: Sequence[int] = ()) -> None:
        self.model = model
        # Made without the config, it keeps the tokens that have left a sliding window.
        self._cache = DynamicCache()
        self._tokens: Sequence[int] = ()
        self._preamble_length = len(preamble)
        if preamble:
            self.read(preamble)

    def read(self, tokens: Sequence[int]) -> torch.Tensor:
        """The last token's final hidden state. Hooks see only the tokens after the preamble."""
        kept = min(self._preamble_length, shared_length(self._tokens, tokens[:-1]))
        if stale := len(self._tokens) - kept:
            self._cache.crop(-stale)
        self._tokens = tokens
        return self._pass(torch.tensor(tokens[kept:], device=self.model.device))[-1]

    @torch.no_grad()
    def logprobs(self, states: torch.Tensor, candidates: list[int]) -> torch.Tensor:
        """From final hidden states, the log-probability of each candidate as the next token."""
        logits = self.model.get_output_embeddings()(states)
        return require_finite(logits.float().log_softmax(-1)[..., candidates]).cpu()

    def score(self, texts: Sequence[list[int]], candidates: list[int]) -> torch.Tensor:
        """Texts x candidates, for texts that each branch off the one that was last read."""
        starts = range(0, len(texts), _TEXTS_PER_PASS)
        passes = (self._read_branches(texts[start : start + _TEXTS_PER_PASS]) for start in starts)
        return torch.cat([self.logprobs(states, candidates) for states in passes])

    def _read_branches(self, texts: Sequence[list[int]]) -> torch.Tensor:
        """Each text's last state. The branches lie end to end in one pass, masked from each other.

        They fork where tokens differ, not text: `.` and a blank line are one token, or two.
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
        """transformers takes a four-dimensional mask as it is, so any window is ours to apply."""
        config, dtype = self.model.config, self.model.dtype

        def additive(allowed: torch.Tensor) -> torch.Tensor:
            return torch.where(allowed, 0, torch.finfo(dtype).min).to(dtype)[None, None]

        # Some checkpoints carry the setting although their architecture has no such thing.
        window = hasattr(type(config), "sliding_window") and config.sliding_window
        if not window:
            return additive(visible)
        windowed = additive(visible & (distances < window))
        if config.model_type in ("qwen2", "qwen3", "smollm3"):
            return {"full_attention": additive(visible), "sliding_attention": windowed}
        return windowed


def require_finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise FarlError(
            "The model's activations are not finite. Its weights have diverged, or overflow in "
            "this precision: audit it with --dtype bfloat16 or float32."
        )
    return values
