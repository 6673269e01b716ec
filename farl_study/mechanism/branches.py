"""Many endings of one text, scored together on that text's cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from farl_models.batches import CACHE
from farl_study.mechanism.anatomy import require_finite

# Bounds the mask and the logits of one pass, however many steps a thought has.
_BRANCHES_PER_PASS = 64


class Branch(NamedTuple):
    """The trunk's first `fork` tokens, and then `tail`."""

    fork: int
    tail: list[int]


class Trunk:
    """A sequence whose keys and values have been computed once."""

    @torch.no_grad()
    def __init__(self, model: Any, tokens: list[int]) -> None:
        self._model = model
        self._tokens = np.array(tokens)
        # Made without the config, it keeps the tokens that have left a sliding window.
        self._cache = DynamicCache()
        inputs = torch.tensor([tokens], device=model.device)
        model(input_ids=inputs, **{CACHE: self._cache}, use_cache=True, logits_to_keep=1)

    def branch_to(self, tokens: list[int]) -> Branch:
        """Compares tokens and not text: `.` and a blank line are one token, or two, by context."""
        length = min(len(tokens) - 1, len(self._tokens))
        different = np.flatnonzero(self._tokens[:length] != tokens[:length])
        fork = int(different[0]) if len(different) else length
        return Branch(fork, tokens[fork:])

    @torch.no_grad()
    def score(self, branches: Sequence[Branch], candidates: list[int]) -> torch.Tensor:
        """Branches x candidates: the log-probability of each as the token after each branch.

        The tails run end to end in one pass. Each sees its own part of the trunk, and itself.
        """
        device = self._model.device
        tokens, positions, forks, owners = torch.tensor(
            [
                (token, fork + offset, fork, owner)
                for owner, (fork, tail) in enumerate(branches)
                for offset, token in enumerate(tail)
            ],
            device=device,
        ).T
        ends = torch.tensor([len(tail) for _, tail in branches], device=device).cumsum(0) - 1
        trunk = torch.arange(len(self._tokens), device=device)
        distances = positions[:, None] - torch.cat([trunk, positions])
        related = torch.cat([trunk < forks[:, None], owners == owners[:, None]], dim=1)
        logits = self._model(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=self._masks(related & (distances >= 0), distances),
            **{CACHE: self._cache},
            use_cache=True,
            logits_to_keep=ends,
        ).logits[0]
        self._cache.crop(-len(tokens))
        return require_finite(logits.float().log_softmax(-1)[:, candidates]).cpu()

    def _masks(
        self, visible: torch.Tensor, distances: torch.Tensor
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        """transformers takes a four-dimensional mask as it is, so any window is ours to apply."""
        config, dtype = self._model.config, self._model.dtype

        def additive(allowed: torch.Tensor) -> torch.Tensor:
            mask = torch.zeros_like(allowed, dtype=dtype)
            return mask.masked_fill(~allowed, torch.finfo(dtype).min)[None, None]

        # Some checkpoints carry the setting although their architecture has no such thing.
        window = hasattr(type(config), "sliding_window") and config.sliding_window
        if not window:
            return additive(visible)
        windowed = additive(visible & (distances < window))
        if config.model_type in ("qwen2", "qwen3"):
            return {"full_attention": additive(visible), "sliding_attention": windowed}
        return windowed


def score_prefixes(model: Any, sequences: list[list[int]], candidates: list[int]) -> torch.Tensor:
    """What a pass over each sequence would score, for sequences that grow along one text."""
    trunk = Trunk(model, sequences[-1])
    branches = [trunk.branch_to(tokens) for tokens in sequences]
    starts = range(0, len(branches), _BRANCHES_PER_PASS)
    return torch.cat(
        [trunk.score(branches[start : start + _BRANCHES_PER_PASS], candidates) for start in starts]
    )
