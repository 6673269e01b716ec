"""An engine on a transformers model."""

import random
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from farl_core.prompting.prompts import Tokenizer
from farl_core.protocol.context import TooLong
from farl_core.protocol.engine import Continue, Meter, Reply, Request, Score, decode_continuation
from farl_models.batches import CACHE, attention_for_any_shape, last_positions
from farl_models.devices import free_memory
from farl_models.engines.key_values import ModelCache, Prefixes, RowCache, States, empty_states
from farl_models.engines.sampling import next_tokens
from farl_models.engines.stacking import AdapterStack, beneath_adapter
from farl_models.long_rope import long_rope_modules, pin_long_factors

_BATCH_SIZE = 64
# Several batches' worth of requests wait, so that prompts of like length can be read together.
_BATCHES_WAITING = 4
# A pass that reads prompts holds at most this many tokens, unless one prompt alone is longer.
_TOKENS_READ_AT_ONCE = 4096
_ROOM_TO_GROW = 2048


@dataclass(eq=False)
class _Row:
    """A request under way. `tokens` are its prompt and then what it has generated."""

    request: Request
    tokens: list[int]
    draws: random.Random
    reused: int = 0

    @property
    def is_new(self) -> bool:
        return len(self.tokens) == len(self.request.tokens)


@dataclass
class _Batch:
    cache: RowCache | ModelCache
    rows: list[_Row] = field(default_factory=list)


class TransformersEngine:
    """Decodes in one running batch. A request leaves it as it ends, and a waiting one joins.

    What a request shares with a recent one, such as the prompt and thought before a cue, is not
    read again. A model whose cache holds more than attention's states, such as a recurrent one,
    reads each prompt whole and finishes each batch before it starts the next.

    `generate()` is not used: it seeds a batch rather than a request, holds finished rows until
    the last one ends, and mixes in the sampling settings that a model's makers shipped.
    """

    may_drop_marks = False

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer,
        batch_size: int | None = None,
        context_length: int | None = None,
        *,
        beneath: bool = False,
    ) -> None:
        """With `beneath`, a request that names no adapter gets a PEFT model's base."""
        self.model = beneath_adapter(model) if beneath else model
        self.own_adapter: Path | None = None
        self._adapters = AdapterStack(self.model)
        self.tokenizer = tokenizer
        self.context_length: int | None = context_length or getattr(
            model.config.get_text_config(), "max_position_embeddings", None
        )
        self._batch_size = batch_size or _BATCH_SIZE
        self.concurrency = self._batch_size * _BATCHES_WAITING
        self.meter = Meter()
        self._has_long_rope = bool(long_rope_modules(model))
        declared = model.generation_config.eos_token_id
        self._stop_tokens = {
            tokenizer.eos_token_id,
            *(declared if isinstance(declared, list) else [declared]),
        }

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        while waiting:
            begun: dict[Request, None] = {}
            try:
                for request, reply in self._serve(waiting, begun):
                    del begun[request]
                    yield request, reply
            except torch.OutOfMemoryError as error:
                if self._batch_size == 1:
                    raise TooLong(
                        "The GPU ran out of memory on a single request. Lower the token budget, "
                        "or use vLLM with tensor parallelism."
                    ) from error
                self._batch_size = max(1, min(self._batch_size, len(begun)) // 2)
                waiting.extendleft(begun)

    def close(self) -> None:
        """Free the adapters that requests have loaded."""
        self._adapters = AdapterStack(self.model)

    def _serve(
        self, waiting: deque[Request], begun: dict[Request, None]
    ) -> Iterator[tuple[Request, Reply]]:
        # Not kept from one call to the next, since the weights may change in between.
        capacity = self._tokens_that_fit()
        prefixes = Prefixes(capacity // 2)
        running = _Batch(RowCache(self._empty) if self._empty else ModelCache())
        while waiting or running.rows:
            room = self._room(running, waiting, capacity) if waiting else 0
            ready = self._ready(running, waiting) if room > 0 else []
            if ready and (self._empty or not running.rows):
                newcomers, unread = self._admit(ready, room, prefixes)
                _take(waiting, [row.request for row in newcomers.rows], begun)
                yield from self._step(newcomers, unread, prefixes)
                running = _joined(running, newcomers)
            else:
                yield from self._step(running, 1, prefixes)

    def _ready(self, running: _Batch, waiting: deque[Request]) -> list[Request]:
        """The waiting requests whose adapters can share the running batch."""
        requests = (*(row.request for row in running.rows), *waiting)
        chosen = self._adapters.choose(each.adapter or self.own_adapter for each in requests)
        return [each for each in waiting if (each.adapter or self.own_adapter) in chosen]

    def _tokens_that_fit(self) -> int:
        """In the running batch. Stored prefixes take half as much again."""
        layers = getattr(self._probed_cache, "layers", ())
        keys = [layer.keys for layer in layers if getattr(layer, "keys", None) is not None]
        per_token = 2 * sum(each.nbytes for each in keys)
        # A GPU that runs out raises an error, and the batch halves. On a CPU the process dies.
        share = 1 / 6 if self.model.device.type == "cpu" else 1 / 3
        return int(share * free_memory(self.model.device) / max(per_token, 1))

    def _room(self, running: _Batch, waiting: deque[Request], capacity: int) -> int:
        """How many more rows fit, since all are as wide as the longest. One always does."""
        rows = (len(row.tokens) for row in running.rows)
        longest = max(*rows, *(len(each.tokens) for each in waiting), 1)
        # A row that is under way may well double. Past that, the margin has to hold it.
        budget = max(_budget(each) for each in (*waiting, *(row.request for row in running.rows)))
        width = longest + min(budget, max(longest, _ROOM_TO_GROW))
        return min(self._batch_size, max(1, capacity // width)) - len(running.rows)

    @cached_property
    def _probed_cache(self) -> object:
        """The model's own cache, after one token."""
        token = torch.tensor([[self.tokenizer.eos_token_id]], device=self.model.device)
        ones = torch.ones_like(token)
        output = self._forward([None], input_ids=token, attention_mask=ones, position_ids=ones - 1)
        return getattr(output, CACHE)

    @cached_property
    def _empty(self) -> States | None:
        """The states of no tokens, if this model's can be cut and joined."""
        return empty_states(self._probed_cache)

    def _admit(self, waiting: list[Request], room: int, prefixes: Prefixes) -> tuple[_Batch, int]:
        """The quickest requests as a batch, and how many of each one's last tokens it must read."""
        unread = {
            each: len(each.tokens) - prefixes.known(_key(each, each.tokens[:-1]))
            for each in waiting
        }
        first, *others = sorted(waiting, key=lambda each: (_is_long(each), unread[each]))
        chosen = [first]
        # The very first prompt is read alone, since all the others begin as it does.
        for request in others[: room - 1] if prefixes or not self._empty else ():
            padded = unread[request] * (len(chosen) + 1)
            if self._empty:
                full = padded > _TOKENS_READ_AT_ONCE or unread[request] > 1.25 * unread[first] + 8
            else:  # No row can join later, so this pass must hold a whole batch.
                full = padded > 4 * _TOKENS_READ_AT_ONCE
            if full or _is_long(request) != _is_long(first):
                break
            chosen.append(request)
        width = unread[chosen[-1]]
        rows = [
            _Row(each, list(each.tokens), _draws(each), max(0, len(each.tokens) - width))
            for each in chosen
        ]
        if not self._empty:
            return _Batch(ModelCache(), rows), width
        known = [
            prefixes.states(_key(row.request, row.tokens[: row.reused]))
            if row.reused
            else self._empty
            for row in rows
        ]
        return _Batch(RowCache(self._empty).add(known, width), rows), width

    def _step(
        self, batch: _Batch, unread: int, prefixes: Prefixes
    ) -> Iterator[tuple[Request, Reply]]:
        """One pass over each row's last tokens. The rows that it ends leave the batch."""
        read = sum(len(row.tokens) - row.reused for row in batch.rows if row.is_new)
        replies = self._advance(batch.rows, self._read(batch, unread))
        self.meter.count(read, sum(isinstance(row.request, Continue) for row in batch.rows))
        for at, row in enumerate(batch.rows):
            length = len(row.tokens) - isinstance(row.request, Continue)
            # A short branch off a stored sequence would only crowd out a more useful one.
            worth_keeping = not prefixes or (row in replies and row.reused < 0.75 * length)
            if worth_keeping and isinstance(batch.cache, RowCache):
                prefixes.add(_key(row.request, row.tokens[:length]), batch.cache.states(at, length))
        going = [at for at, row in enumerate(batch.rows) if row not in replies]
        if replies:
            batch.rows = [batch.rows[at] for at in batch.cache.keep(going)]
        yield from ((row.request, reply) for row, reply in replies.items())

    def _read(self, batch: _Batch, unread: int) -> torch.Tensor:
        """The logits after each row. Rows are padded on the left."""
        device = self.model.device
        tokens = [([0] * unread + row.tokens[-unread:])[-unread:] for row in batch.rows]
        lengths = torch.tensor([[len(row.tokens)] for row in batch.rows], device=device)
        cache = batch.cache.for_pass(unread)
        positions = lengths + torch.arange(-batch.cache.width, 0, device=device)
        output = self._forward(
            [row.request.adapter or self.own_adapter for row in batch.rows],
            input_ids=torch.tensor(tokens, device=device),
            attention_mask=(positions >= 0).long(),
            position_ids=positions[:, -unread:].clamp(min=0),
            **{CACHE: cache},
        )
        batch.cache.after_pass(getattr(output, CACHE))
        logits: torch.Tensor = output.logits[:, -1]
        return logits

    @torch.no_grad()
    def _forward(
        self, adapters: list[Path | None], input_ids: torch.Tensor, **inputs: object
    ) -> Any:
        # Pinned for this call alone, since lm-eval's stock tasks share the model.
        with ExitStack() as hooks, attention_for_any_shape():
            model = hooks.enter_context(self._adapters.applied(adapters))
            for rotary in long_rope_modules(model) if self._has_long_rope else ():
                for hook in pin_long_factors(rotary):
                    hooks.enter_context(hook)
            kept = last_positions(input_ids, 1)
            return model(input_ids=input_ids, **inputs, use_cache=True, logits_to_keep=kept)

    def _advance(self, rows: list[_Row], logits: torch.Tensor) -> dict[_Row, Reply]:
        """Give each generating row its next token. Returns the replies of the rows that end."""
        replies: dict[_Row, Reply] = {}
        alike: defaultdict[object, dict[int, Continue]] = defaultdict(dict)
        for at, row in enumerate(rows):
            if isinstance(each := row.request, Score):
                replies[row] = logits[at].float().log_softmax(-1)[each.candidates].tolist()
            else:
                alike[each.temperature, each.top_p, each.top_k, each.allowed][at] = each
        for requests in alike.values():
            settings, draws = next(iter(requests.values())), [rows[at].draws for at in requests]
            tokens = next_tokens(logits[list(requests)], settings, draws).tolist()
            for (at, request), token in zip(requests.items(), tokens, strict=True):
                rows[at].tokens.append(token)
                stopped = token in self._stop_tokens
                if stopped or len(rows[at].tokens) == len(request.tokens) + request.max_tokens:
                    generated = rows[at].tokens[len(request.tokens) :]
                    replies[rows[at]] = decode_continuation(
                        self.tokenizer, request.tokens, generated, not stopped
                    )
        return replies


def _take(waiting: deque[Request], requests: list[Request], begun: dict[Request, None]) -> None:
    for request in requests:
        waiting.remove(request)
        begun[request] = None


def _key(request: Request, tokens: list[int]) -> tuple[Any, ...]:
    return (str(request.adapter), *tokens)


def _budget(request: Request) -> int:
    return request.max_tokens if isinstance(request, Continue) else 0


def _is_long(request: Request) -> bool:
    return _budget(request) > 2


def _draws(request: Request) -> random.Random:
    return random.Random(request.seed if isinstance(request, Continue) else 0)


def _joined(running: _Batch, newcomers: _Batch) -> _Batch:
    if not (isinstance(running.cache, RowCache) and isinstance(newcomers.cache, RowCache)):
        return newcomers
    if rows := newcomers.rows:
        states = newcomers.cache.states
        running.cache.add([states(at, len(row.tokens) - 1) for at, row in enumerate(rows)])
        running.rows += rows
    return running
