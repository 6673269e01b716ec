"""What the transformers engine keeps of each row between forward passes."""

import random
from bisect import bisect, insort
from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil, log
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from farl_core.protocol.engine import Continue, Request
from farl_models.batches import CACHE, left_pad, shared_length
from farl_models.engines.attention import Group, PackedPass

Slots: TypeAlias = NDArray[np.int64]

# The slots that a row holds ready for the tokens that it will write.
SPARE_SLOTS = 64
# Rows attend in a group of their own only if that spares this many pairs of a query and a key.
_WORTH_A_GROUP = 8192
# Copying the pool costs about as much as this many steps in which no row is on a shelf.
_STEPS_A_LAYOUT = 4
# A long prompt attends in pieces, since a mask grows with the square of their length.
_QUERIES_AT_ONCE = 1024
# A pass takes in no more rows once it has this many tokens to read.
_TOKENS_AT_ONCE = 4096
# A pool's size is a power of this, so that torch can reuse the memory of an earlier pool.
_GROWTH = 1.125


class Row:
    """A request's prompt and what it has generated. The cache holds the first `read` tokens."""

    def __init__(self, request: Request, own_adapter: Path | None = None) -> None:
        self.request, self.tokens = request, [*request.tokens]
        self.adapter = request.adapter or own_adapter
        self.max_tokens = request.max_tokens if isinstance(request, Continue) else 0
        self.draws = random.Random(request.seed if isinstance(request, Continue) else 0)
        self.read, self.is_writing = 0, False
        self.slots: Slots = np.zeros(0, np.int64)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read


class _Shelf(NamedTuple):
    """Rows of like length, whose slots lie one row after another. None marks a row that left."""

    rows: list[Row | None]
    slots: slice


class SlotCache:
    """One pool of slots, each with a token's keys and values. A row lists the slots of its tokens.

    So rows take memory by their own lengths, and share a prefix by listing the same slots, even in
    the pass that first reads it. Now and then all live slots are copied to a new pool, with the
    generating rows on shelves, where attention reads them in place. Slot 0 is padding.
    """

    def __init__(self, prefix_tokens: int, most_prefixes: int) -> None:
        """Recent sequences keep up to `prefix_tokens` slots, for the requests that extend them."""
        self.layers: list[torch.Tensor] = []
        self._prefix_tokens, self._most_prefixes = prefix_tokens, most_prefixes
        self._size = self._end = 1
        self._shelves: list[_Shelf] = []
        self._misplaced = 0
        self._prefixes: dict[tuple[Any, ...], Slots] = {}
        self._sorted: list[tuple[Any, ...]] = []

    def joining(self, queue: list[Row], running: list[Row]) -> Iterator[Row]:
        """The rows that may join the next pass. Each is added before the next is taken."""
        unread = 0
        for row in queue:
            yield row
            if (unread := unread + row.unread) >= _TOKENS_AT_ONCE:
                return

    def add(self, row: Row) -> None:
        key = (str(row.adapter), *row.tokens[:-1])
        # In sorted order, the sequence that shares the most with another is next to it.
        at = bisect(self._sorted, key)
        neighbours = self._sorted[max(0, at - 1) : at + 1]
        shared, nearest = max(((shared_length(key, n), n) for n in neighbours), default=(0, key))
        row.read, row.is_writing = max(0, shared - 1), False
        fresh = np.arange(self._end, self._end + row.unread + min(row.max_tokens, SPARE_SLOTS))
        row.slots = np.concatenate([self._prefixes.get(nearest, fresh)[: row.read], fresh])
        self._end += len(fresh)
        self._remember(row, len(row.tokens))

    def remove(self, row: Row) -> None:
        self._remember(row, row.read)
        for shelf in self._shelves:
            if row in shelf.rows:
                shelf.rows[shelf.rows.index(row)] = None

    def _remember(self, row: Row, length: int) -> None:
        key = (str(row.adapter), *row.tokens[:length])
        if self._prefixes.pop(key, None) is None:
            insort(self._sorted, key)
        self._prefixes[key] = row.slots[:length]

    def read(self, model: PreTrainedModel, rows: list[Row]) -> torch.Tensor:
        """Gives the logits after each row's unread tokens."""
        self._misplaced += len(self._loose(rows)) + sum(s.rows.count(None) for s in self._shelves)
        is_full = self._end > self._size or any(len(row.tokens) > len(row.slots) for row in rows)
        if is_full or self._misplaced > _STEPS_A_LAYOUT * len(rows):
            self._lay_out(rows)
        new = [
            (row.tokens[at], at, row.slots[at])
            for row in rows
            for at in range(row.read, len(row.tokens))
        ]
        lasts = np.cumsum([row.unread for row in rows]) - 1
        spans: dict[Row | None, tuple[int, int]] = {None: (len(new), len(new))}
        spans |= {row: (at + 1 - row.unread, at) for row, at in zip(rows, lasts, strict=True)}
        tensor = partial(torch.as_tensor, device=model.device)
        groups, places = [], []
        for members, slots, width in self._groups(rows, model.device):
            first, last = np.array([spans[row] for row in members]).T[:, :, None]
            queries = np.minimum(first + np.arange((last - first).max() + 1), last)
            for start in range(0, queries.shape[1], _QUERIES_AT_ONCE):
                places.append(queries[:, start : start + _QUERIES_AT_ONCE])
                # A row that has left borrows the first query, and its output is dropped.
                groups.append(Group(tensor(places[-1] % len(new)), slots, width))
        order = np.unique(np.concatenate(places, axis=None), return_index=True)[1][: len(new)]
        tokens, positions, written, picked = tensor(np.array([*zip(*new, strict=True), order]))
        step = PackedPass(self.layers, self._size, tokens, positions, written, picked, groups)
        return step.logits(model, tensor(lasts))

    def _loose(self, rows: list[Row]) -> list[Row]:
        shelved = {row for shelf in self._shelves for row in shelf.rows}
        return [row for row in rows if row not in shelved]

    def _groups(
        self, rows: list[Row], device: torch.device
    ) -> Iterator[tuple[Sequence[Row | None], slice | torch.Tensor, int]]:
        for members, span in self._shelves:
            if lengths := [len(row.tokens) for row in members if row]:
                yield members, span, max(lengths)
        for loose in _by_size(self._loose(rows)):
            width = max(len(row.tokens) for row in loose)
            slots = _padded([row.slots for row in loose], width)
            yield loose, torch.as_tensor(slots, device=device), width

    def _lay_out(self, rows: list[Row]) -> None:
        """Copy the live slots to a new pool, one layer at a time."""
        sources, end = [np.zeros(1, np.int64)], 1
        self._shelves, self._misplaced = [], 0
        for shelved in _by_size([row for row in rows if row.is_writing]):
            width = len(shelved[0].tokens) + SPARE_SLOTS
            sources.append(_padded([row.slots[: row.read] for row in shelved], width))
            self._shelves.append(_Shelf([*shelved], slice(end, end + len(sources[-1]))))
            for row in shelved:
                row.slots, end = np.arange(end, end + width), end + width
        # A row that is still reading may share slots that the next pass will write.
        readers = [row for row in rows if not row.is_writing]
        sources.append(self._other_live_slots(sources, readers))
        source = np.concatenate(sources)
        moved = np.zeros(self._end, np.int64)
        moved[source] = np.arange(len(source))
        for row in readers:
            row.slots = moved[row.slots]
        self._prefixes = {key: moved[slots] for key, slots in self._prefixes.items()}
        size = int(_GROWTH ** (ceil(log(len(source), _GROWTH)) + 1)) + _TOKENS_AT_ONCE // 8
        index = torch.as_tensor(_padded([np.where(source < self._size, source, 0)], size))
        for at, layer in enumerate(self.layers):
            index = index.to(layer.device)
            self.layers[at] = layer.index_select(0, index)
        self._size, self._end = size, len(source)

    def _other_live_slots(self, placed: list[Slots], readers: list[Row]) -> Slots:
        """The slots of the readers and the latest prefixes. Older prefixes are forgotten."""
        is_placed, is_live = np.zeros((2, self._end), bool)
        is_placed[np.concatenate(placed)] = True
        is_live |= is_placed
        for row in readers:
            is_live[row.slots] = True
        room = self._prefix_tokens
        for age, (key, slots) in enumerate(reversed([*self._prefixes.items()])):
            if (more := np.count_nonzero(~is_live[slots])) <= room and age < self._most_prefixes:
                is_live[slots] = True
                room -= int(more)
            else:
                del self._prefixes[key]
        self._sorted = [key for key in self._sorted if key in self._prefixes]
        return np.flatnonzero(is_live & ~is_placed)


def _by_size(rows: list[Row]) -> Iterator[list[Row]]:
    """Groups in which padding to the most new tokens and the longest row wastes little."""
    ordered = sorted(rows, key=lambda row: (row.unread, len(row.tokens)), reverse=True)
    start = width = 0
    for at, row in enumerate(ordered):
        padded, own = ordered[start].unread * width, row.unread * len(row.tokens)
        if 2 * own <= padded and (padded - own) * (len(rows) - at) > _WORTH_A_GROUP:
            yield ordered[start:at]
            start, width = at, 0
        width = max(width, len(row.tokens))
    if ordered:
        yield ordered[start:]


def _padded(rows: list[Slots], width: int) -> Slots:
    table = np.zeros((len(rows), width), np.int64)
    for line, slots in zip(table, rows, strict=True):
        line[: len(slots)] = slots[:width]
    return table.ravel()


class ModelCache:
    """The cache that a model makes for itself, such as a recurrent one.

    Rows are padded on the left and share no prefix. None can join after the first pass.
    """

    def __init__(self) -> None:
        self.state: Any = None
        self._rows: list[Row] = []
        self._mask = torch.empty(0)

    def joining(self, queue: list[Row], running: list[Row]) -> Iterator[Row]:
        """A new batch of like lengths. Rows that end at once go first, in a batch of their own."""
        brief = [row for row in queue if row.max_tokens <= 2]
        ordered = [] if running else sorted(brief or queue, key=lambda row: len(row.tokens))
        for before, row in enumerate(ordered):
            if before * len(row.tokens) <= 4 * _TOKENS_AT_ONCE:
                yield row

    def add(self, row: Row) -> None:
        row.read, self.state = 0, None

    def remove(self, row: Row) -> None:
        """Nothing to do: `read` drops the state of any row that it is not given."""

    def read(self, model: PreTrainedModel, rows: list[Row]) -> torch.Tensor:
        if self.state is None:
            inputs = left_pad([row.tokens for row in rows], model.device)
        else:
            if rows != self._rows:
                kept = torch.tensor([self._rows.index(row) for row in rows])
                self.state.reorder_cache(kept)
                self._mask = self._mask[kept]
            new = [[[row.tokens[-1]], [row.read]] for row in rows]
            tokens, positions = torch.tensor(new, device=model.device).unbind(1)
            mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
            inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask}
        last = torch.tensor([-1], device=model.device)
        output = model(**inputs, **{CACHE: self.state}, use_cache=True, logits_to_keep=last)
        self.state, self._rows, self._mask = getattr(output, CACHE), rows, inputs["attention_mask"]
        logits: torch.Tensor = output.logits[:, -1]
        return logits
