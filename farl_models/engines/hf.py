"""An engine on a transformers model."""

import random
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from farl_core.prompting.prompts import Tokenizer
from farl_core.protocol.context import TooLong
from farl_core.protocol.engine import Continue, Reply, Request, Score, decode_continuation
from farl_core.services.progress import Meter
from farl_models.batches import attention_for_any_shape
from farl_models.devices import free_memory
from farl_models.engines.key_values import SPARE_SLOTS, ModelCache, Row, SlotCache
from farl_models.engines.sampling import next_tokens
from farl_models.engines.stacking import AdapterStack, beneath_adapter
from farl_models.long_rope import long_rope_modules, pin_long_factors

# By default, the batch holds as many rows of this length as fit in the memory.
_TYPICAL_TOKENS = 768
_MOST_ROWS = 512
# Rows join until they fill this share of the cache, which leaves them room to grow.
_FULL = 0.85


@dataclass(eq=False, kw_only=True)
class _Row(Row):
    request: Request
    draws: random.Random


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
        self.tokenizer = tokenizer
        self.context_length: int | None = context_length or getattr(
            model.config.get_text_config(), "max_position_embeddings", None
        )
        self.own_adapter: Path | None = None
        self.meter = Meter()
        self._batch_size = batch_size
        self._adapters = AdapterStack(self.model)
        self._has_long_rope = bool(long_rope_modules(model))
        declared = model.generation_config.eos_token_id
        self._stop_tokens = {
            tokenizer.eos_token_id,
            *(declared if isinstance(declared, list) else [declared]),
        }

    @cached_property
    def batch_size(self) -> int:
        fitting = self._tokens_that_fit() // _TYPICAL_TOKENS
        return self._batch_size or min(max(fitting, 1), _MOST_ROWS)

    @cached_property
    def concurrency(self) -> int:
        """More than fit, so that a row which leaves is replaced in the next pass."""
        return self.batch_size + self.batch_size // 2 + 1

    def close(self) -> None:
        """Free the adapters that requests have loaded."""
        self._adapters = AdapterStack(self.model)

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        queue: list[_Row] = []
        running: list[_Row] = []
        while waiting or queue:
            try:
                yield from self._serve(waiting, queue, running)
            except torch.OutOfMemoryError as error:
                if len(running) <= 1:
                    raise TooLong(
                        "The GPU ran out of memory on a single request. Lower the token budget, "
                        "or use vLLM with tensor parallelism."
                    ) from error
                self.batch_size = len(running) // 2
                queue, running = running + queue, []

    def _serve(
        self, waiting: deque[Request], queue: list[_Row], running: list[_Row]
    ) -> Iterator[tuple[Request, Reply]]:
        # The cache is not kept from one call to the next, since the weights may change in between.
        capacity = self._tokens_that_fit()
        prefix_tokens = min(capacity // 3, 2 * self.batch_size * _TYPICAL_TOKENS)
        cache: SlotCache | ModelCache = ModelCache()
        if self._cache_kind[0]:
            cache = SlotCache(prefix_tokens, most_prefixes=256 + 4 * self.batch_size)
        while waiting or queue or running:
            queue += (self._row(waiting.popleft()) for _ in range(len(waiting)))
            # The newest rows make way when the others outgrow the memory, and are read again later.
            while len(running) > 1 and _tokens_held(running) > capacity:
                cache.remove(running[-1])
                queue.insert(0, running.pop())
            if queue and len(running) < self.batch_size:
                self._admit(queue, running, cache, _FULL * capacity - _tokens_held(running))
            unread = sum(row.unread for row in running if not row.is_writing)
            replies = self._advance(running, self._read(cache, running))
            written = sum(isinstance(row.request, Continue) for row in running)
            self.meter.count(unread, written, rows=len(running))
            running[:] = [row for row in running if row not in replies]
            for row in replies:
                cache.remove(row)
            yield from ((row.request, reply) for row, reply in replies.items())

    def _row(self, request: Request) -> _Row:
        budget, seed = (0, 0) if isinstance(request, Score) else (request.max_tokens, request.seed)
        adapter, draws = request.adapter or self.own_adapter, random.Random(seed)
        return _Row([*request.tokens], adapter, budget, request=request, draws=draws)

    def _admit(
        self, queue: list[_Row], running: list[_Row], cache: SlotCache | ModelCache, room: float
    ) -> None:
        """Start waiting rows whose adapters can share the batch. One row always fits."""
        chosen = self._adapters.choose(row.adapter for row in running + queue)
        for row in cache.joining([row for row in queue if row.adapter in chosen], running):
            room -= _tokens_held([row])
            if running and (len(running) == self.batch_size or room < 0):
                break
            queue.remove(row)
            running.append(row)
            cache.add(row)

    @torch.no_grad()
    def _read(self, cache: SlotCache | ModelCache, rows: Sequence[Row]) -> torch.Tensor:
        """The logits after each row."""
        adapters = [row.adapter for row in rows]
        lengths = [row.unread for row in rows] if isinstance(cache, SlotCache) else None
        with ExitStack() as hooks, attention_for_any_shape():
            model = hooks.enter_context(self._adapters.applied(adapters, lengths))
            # Pinned for this call alone, since lm-eval's stock tasks share the model.
            for rotary in long_rope_modules(model) if self._has_long_rope else ():
                for hook in pin_long_factors(rotary):
                    hooks.enter_context(hook)
            logits = cache.read(model, [*rows])
        for row in rows:
            row.read, row.is_writing = len(row.tokens), True
        return logits

    def _tokens_that_fit(self) -> int:
        """In the running rows. Padding and stored prefixes take about as much again."""
        # A GPU that runs out raises an error, and the batch halves. On a CPU the process dies.
        share = 1 / 6 if self.model.device.type == "cpu" else 0.4
        return int(share * free_memory(self.model.device) / max(self._cache_kind[1], 1))

    @cached_property
    def _cache_kind(self) -> tuple[bool, int]:
        """Whether a `SlotCache` can serve the model, and the bytes of a token in its cache."""
        own, slots = ModelCache(), SlotCache(0, 0)
        self._read(own, [row := Row([self.tokenizer.eos_token_id], None)])
        layers = getattr(own.state, "layers", ())
        kinds = {type(own.state), *map(type, layers)}
        is_plain = kinds <= {DynamicCache, DynamicLayer, DynamicSlidingWindowLayer}
        if is_plain and self.model.is_backend_compatible():
            slots.add(row)
            # A few models' attention needs a mask as a tensor, or drops our keyword.
            with suppress(AttributeError, KeyError, TypeError):
                self._read(slots, [row])
        if slots.layers:
            return True, sum(layer[0].nbytes for layer in slots.layers)
        keys = (getattr(layer, "keys", None) for layer in layers)
        # Every row is padded to the longest, which is some three times their mean.
        return False, 3 * sum(2 * each.nbytes for each in keys if each is not None)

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


def _tokens_held(rows: list[_Row]) -> int:
    return sum(len(row.tokens) + SPARE_SLOTS for row in rows)
