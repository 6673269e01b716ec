"""The attention keys and values that the transformers engine keeps between forward passes."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from farl_models.batches import shared_length

# One sequence's keys and values, layer after layer. Each is heads x tokens x width.
States: TypeAlias = list[torch.Tensor]

_SPARE_COLUMNS = 128
_MOST_PREFIXES = 256


def empty_states(cache: object) -> States | None:
    """The states of no tokens, shaped like this cache's. None if it holds more than attention's."""
    if type(cache) is not DynamicCache:
        return None
    layers: list[Any] = cache.layers  # type: ignore[attr-defined]
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    if not all(type(layer) in plain and layer.is_initialized for layer in layers):
        return None
    return [each[0, :, :0] for layer in layers for each in (layer.keys, layer.values)]


class ModelCache:
    """The cache that a model makes for itself, such as a recurrent one. Rows can only leave it."""

    def __init__(self) -> None:
        self.width = 0
        self._cache: Any = None

    def for_pass(self, new_tokens: int) -> Cache | None:
        self.width += new_tokens
        return self._cache

    def after_pass(self, cache: Cache) -> None:
        self._cache = cache

    def keep(self, rows: list[int]) -> list[int]:
        if rows:
            self._cache.reorder_cache(torch.tensor(rows))
        return rows


class RowCache:
    """A batch's states, which rows may join and leave between passes. All end in one column.

    transformers' `DynamicCache` copies itself at every token and takes no new rows, and its
    `StaticCache` attends over the whole budget from the first token.
    """

    def __init__(self, empty: States) -> None:
        self._buffers = [each[None][:0] for each in empty]
        self._lengths: list[int] = []
        self._end = 0

    @property
    def width(self) -> int:
        return max(self._lengths, default=0)

    def add(self, rows: Sequence[States], room: int = _SPARE_COLUMNS) -> Self:
        lengths = [states[0].size(1) for states in rows]
        if len(self._lengths) + len(rows) > len(self._buffers[0]) or max(lengths) > self._end:
            self._reallocate(len(self._lengths) + len(rows), max(self.width, *lengths), room)
        for states, length in zip(rows, lengths, strict=True):
            for buffer, each in zip(self._buffers, states, strict=True):
                buffer[len(self._lengths), :, self._end - length : self._end] = each
            self._lengths.append(length)
        return self

    def states(self, row: int, length: int) -> States:
        """Views of a row's last tokens."""
        return [buffer[row, :, self._end - length : self._end] for buffer in self._buffers]

    def for_pass(self, new_tokens: int) -> Cache:
        if self._end + new_tokens > self._buffers[0].size(2):
            self._reallocate(len(self._lengths), self.width, max(new_tokens, _SPARE_COLUMNS))
        self._end += new_tokens
        self._lengths = [length + new_tokens for length in self._lengths]
        columns = slice(self._end - self.width, self._end)
        views = [buffer[: len(self._lengths), :, columns] for buffer in self._buffers]
        pairs = zip(views[::2], views[1::2], strict=True)
        return Cache(layers=[_LayerView(keys, values, new_tokens) for keys, values in pairs])

    def after_pass(self, cache: Cache) -> None:
        """The pass has written straight into the buffers."""

    def keep(self, rows: list[int]) -> list[int]:
        """Drop the other rows, and return these in their new order. The last ones fill the gaps."""
        movers = [row for row in rows if row >= len(rows)]
        order = [place if place in rows else movers.pop() for place in range(len(rows))]
        for place, row in enumerate(order):
            if place != row:
                columns = slice(self._end - self._lengths[row], self._end)
                for buffer in self._buffers:
                    buffer[place, :, columns] = buffer[row, :, columns]
        self._lengths = [self._lengths[row] for row in order]
        return order

    def _reallocate(self, rows: int, end: int, room: int) -> None:
        used, width = len(self._lengths), self.width
        for at, old in enumerate(self._buffers):
            new = old.new_zeros(rows, old.size(1), end + room, old.size(3))
            new[:used, :, end - width : end] = old[:used, :, self._end - width : self._end]
            self._buffers[at] = new
        self._end = end


class _LayerView(DynamicLayer):
    """One layer of a `RowCache`, with columns at its end for the tokens of one pass."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, new_tokens: int) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self._filled = keys.size(2) - new_tokens

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys[:, :, self._filled :], self.values[:, :, self._filled :] = keys, values
        self._filled = self.keys.size(2)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._filled


class Prefixes:
    """The states of the latest sequences, so that a request reads only what is new in it."""

    def __init__(self, capacity: int) -> None:
        """`capacity` is how many tokens they may hold in all."""
        self._room = capacity
        self._by_age: dict[tuple[int, ...], States] = {}
        self._sorted: list[tuple[int, ...]] = []

    def __len__(self) -> int:
        return len(self._sorted)

    def add(self, tokens: tuple[int, ...], states: States) -> None:
        if tokens in self._by_age:
            return
        self._room -= len(tokens)
        while self._by_age and (self._room < 0 or len(self) == _MOST_PREFIXES):
            oldest = next(iter(self._by_age))
            self._room += len(oldest)
            del self._by_age[oldest]
            self._sorted.remove(oldest)
        self._by_age[tokens] = [each.clone() for each in states]
        self._sorted.insert(bisect(self._sorted, tokens), tokens)

    def known(self, tokens: tuple[int, ...]) -> int:
        """How many leading tokens have stored states."""
        return max(0, self._nearest(tokens)[0] - 1)

    def states(self, tokens: tuple[int, ...]) -> States:
        """Those of tokens that are all known."""
        _, nearest = self._nearest(tokens)
        self._by_age[nearest] = self._by_age.pop(nearest)
        return [each[:, : len(tokens) - 1] for each in self._by_age[nearest]]

    def _nearest(self, tokens: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        # In sorted order, the sequence that shares the most with another is next to it.
        at = bisect(self._sorted, tokens)
        neighbours = self._sorted[max(0, at - 1) : at + 1]
        return max(((shared_length(tokens, each), each) for each in neighbours), default=(0, ()))
