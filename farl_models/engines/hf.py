"""An engine on a transformers model."""

import random
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Tokenizer
from farl_core.protocol.decoding import TooLong
from farl_core.protocol.engine import Continue, Meter, Reply, Request, Score, decode_continuation
from farl_models.batches import attention_for_any_shape, free_memory
from farl_models.engines.key_values import SPARE_SLOTS, ModelCache, Row, SlotCache
from farl_models.engines.stacking import AdapterStack
from farl_models.long_rope import least_context, pin_long_factors

# By default, the batch holds as many rows of this length as fit in the memory.
_TYPICAL_TOKENS = 768
_MOST_ROWS = 512
# Rows join until they fill this share of the cache, which leaves them room to grow.
_FULL = 0.85
# Sorting a whole vocabulary is slow, and the nucleus nearly always lies in this many tokens.
_NUCLEUS_GUESS = 256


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
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.context_length: int | None = context_length or getattr(
            model.config.get_text_config(), "max_position_embeddings", None
        )
        self.own_adapter: Path | None = None
        self.meter = Meter()
        self._batch_size = batch_size
        self._adapters = AdapterStack(self.model)
        self._has_long_rope = bool(least_context(model.config))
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
        """More requests than the batch holds, so that a row is replaced as soon as it leaves."""
        return self.batch_size + self.batch_size // 2 + 1

    def close(self) -> None:
        """Free the adapters that requests have loaded."""
        self._adapters = AdapterStack(self.model)

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        queue: list[Row] = []
        running: list[Row] = []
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
        self, waiting: deque[Request], queue: list[Row], running: list[Row]
    ) -> Iterator[tuple[Request, Reply]]:
        # The cache is not kept from one call to the next, since the weights may change in between.
        capacity = self._tokens_that_fit()
        prefix_tokens = min(capacity // 3, 2 * self.batch_size * _TYPICAL_TOKENS)
        can_pack, _ = self._cache_kind
        cache = SlotCache(prefix_tokens, 256 + 4 * self.batch_size) if can_pack else ModelCache()
        while waiting or queue or running:
            queue += (Row(waiting.popleft(), self.own_adapter) for _ in range(len(waiting)))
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

    def _admit(
        self, queue: list[Row], running: list[Row], cache: SlotCache | ModelCache, room: float
    ) -> None:
        """Start waiting rows whose adapters can share the batch. One row always fits."""
        chosen = self._adapters.choose(
            [row.adapter for row in running], [row.adapter for row in queue]
        )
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
        with (
            self._adapters.applied(adapters, lengths) as model,
            attention_for_any_shape(),
            # Pinned for this pass alone, since lm-eval's stock tasks share the model.
            pin_long_factors(model) if self._has_long_rope else nullcontext(),
        ):
            logits = cache.read(model, [*rows])
        for row in rows:
            row.read, row.is_writing = len(row.tokens), True
        return logits

    def _tokens_that_fit(self) -> int:
        """How many tokens the running rows may hold. Padding and prefixes take as much again."""
        # A GPU that runs out raises an error, and the batch halves. On a CPU the process dies.
        share = 1 / 6 if self.model.device.type == "cpu" else 0.4
        _, token_bytes = self._cache_kind
        return int(share * free_memory(self.model.device) / max(token_bytes, 1))

    @cached_property
    def _cache_kind(self) -> tuple[bool, int]:
        """Whether a `SlotCache` can serve the model, and the bytes of a token in its cache."""
        own, slots = ModelCache(), SlotCache(0, 0)
        self._read(own, [row := Row(Score([self.tokenizer.eos_token_id], []))])
        layers = getattr(own.state, "layers", ())
        kinds = {type(own.state), *map(type, layers)}
        is_plain = kinds <= {DynamicCache, DynamicLayer, DynamicSlidingWindowLayer}
        # Llama 4 scales a query by its place in the input, which packing would change.
        ignores_positions = hasattr(self.model.config.get_text_config(), "attn_temperature_tuning")
        if is_plain and self.model.is_backend_compatible() and not ignores_positions:
            slots.add(row)
            # A few models' attention needs a mask as a tensor, or drops our keyword.
            with suppress(AttributeError, KeyError, TypeError):
                self._read(slots, [row])
        if slots.layers:
            return True, sum(layer[0].nbytes for layer in slots.layers)
        keys = (getattr(layer, "keys", None) for layer in layers)
        # Every row is padded to the longest, which is some three times their mean.
        return False, 3 * sum(2 * each.nbytes for each in keys if each is not None)

    def _advance(self, rows: list[Row], logits: torch.Tensor) -> dict[Row, Reply]:
        """Give each generating row its next token. Returns the replies of the rows that end."""
        replies: dict[Row, Reply] = {}
        alike: defaultdict[object, dict[int, Continue]] = defaultdict(dict)
        for at, row in enumerate(rows):
            if isinstance(each := row.request, Score):
                replies[row] = logits[at].float().log_softmax(-1)[each.candidates].tolist()
            else:
                alike[each.temperature, each.top_p, each.top_k, each.allowed][at] = each
        # All are drawn before any row grows, since a pass that runs out of memory is made again.
        drawn: list[tuple[Row, int]] = []
        for requests in alike.values():
            settings, group = next(iter(requests.values())), [rows[at] for at in requests]
            tokens = next_tokens(logits[list(requests)], settings, [row.draws for row in group])
            drawn += zip(group, tokens.tolist(), strict=True)
        for row, token in drawn:
            row.tokens.append(token)
            prompt, stopped = row.request.tokens, token in self._stop_tokens
            if stopped or len(row.tokens) == len(prompt) + row.max_tokens:
                generated = row.tokens[len(prompt) :]
                replies[row] = decode_continuation(self.tokenizer, prompt, generated, not stopped)
        return replies


def _tokens_held(rows: list[Row]) -> int:
    return sum(len(row.tokens) + SPARE_SLOTS for row in rows)


def next_tokens(
    logits: torch.Tensor, settings: Continue, draws: Sequence[random.Random]
) -> torch.Tensor:
    """One token per row of `logits`. No global generator is read or advanced."""
    logits = logits.float()
    if logits.amax(-1).isnan().any():
        raise FarlError(
            "The model's logits are NaN. Its weights have diverged, or overflow in this "
            "precision: try bfloat16 or float32."
        )
    if settings.allowed:
        barred = torch.full_like(logits[0], -torch.inf)
        barred[list(settings.allowed)] = 0
        logits = logits + barred
    if settings.temperature == 0:
        return logits.argmax(-1)
    probabilities = (logits / settings.temperature).softmax(-1)
    vocabulary = probabilities.size(-1)
    top, tokens = probabilities.topk(min(settings.top_k or _NUCLEUS_GUESS, vocabulary))
    if settings.top_k:
        top = top / top.sum(-1, keepdim=True)
    elif (top.sum(-1) < settings.top_p).any():
        top, tokens = probabilities.sort(descending=True)
    kept = (top * (top.cumsum(-1) - top < settings.top_p)).cumsum(-1)
    points = torch.tensor([[draw.random()] for draw in draws], device=kept.device) * kept[:, -1:]
    return tokens.gather(-1, torch.searchsorted(kept, points)).squeeze(-1)
