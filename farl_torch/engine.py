"""An engine on a transformers model."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from farl_core.engine import Continue, Reply, Request, Score, Tokenizer, decode_continuation
from farl_core.errors import FarlError
from farl_torch.batches import CACHE, left_pad
from farl_torch.long_rope import long_rope_modules, pin_long_factors
from farl_torch.sampling import next_tokens

# Several batches' worth of requests wait, so that a batch can be made of like ones.
_BATCHES_WAITING = 4


class TransformersEngine:
    """Decodes in batches, and lets each request leave its batch as soon as it ends.

    `generate()` is not used: it seeds a batch rather than a request, holds finished rows until
    the last one ends, and mixes in the sampling settings that a model's makers shipped.
    """

    may_drop_marks = False

    def __init__(
        self, model: Any, tokenizer: Tokenizer, batch_size: int, context_length: int | None = None
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.context_length: int | None = context_length or getattr(
            model.config.get_text_config(), "max_position_embeddings", None
        )
        self.concurrency = batch_size * _BATCHES_WAITING
        self._batch_size = batch_size
        self._long_rope = long_rope_modules(model)
        declared = model.generation_config.eos_token_id
        self._stop_tokens = {
            tokenizer.eos_token_id,
            *(declared if isinstance(declared, list) else [declared]),
        }

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        while waiting:
            unanswered = self._take_batch(waiting)
            try:
                for request, reply in self._run(list(unanswered)):
                    unanswered.remove(request)
                    yield request, reply
            except torch.OutOfMemoryError as error:
                if self._batch_size == 1:
                    raise FarlError(
                        "The GPU ran out of memory on a single request. Lower the token budget, "
                        "or use vLLM with tensor parallelism."
                    ) from error
                self._batch_size = max(1, min(self._batch_size, len(unanswered)) // 2)
                waiting.extendleft(unanswered)

    def _take_batch(self, waiting: deque[Request]) -> list[Request]:
        """The quickest request, so that questions end early, and its nearest kin in length."""
        first = min(waiting, key=lambda each: 0 if isinstance(each, Score) else each.max_tokens)
        alike = [request for request in waiting if _kind(request) == _kind(first)]
        alike.sort(key=lambda request: abs(len(request.tokens) - len(first.tokens)))
        batch = alike[: self._batch_size]
        for request in batch:
            waiting.remove(request)
        return batch

    def _forward(self, **inputs: object) -> Any:
        # Pinned for this call alone, since lm-eval's stock tasks share the model.
        with ExitStack() as hooks:
            for rotary in self._long_rope:
                for hook in pin_long_factors(rotary):
                    hooks.enter_context(hook)
            return self.model(**inputs, logits_to_keep=1)

    @torch.no_grad()
    def _run(self, batch: list[Any]) -> Iterator[tuple[Request, Reply]]:
        inputs = left_pad([request.tokens for request in batch], self.model.device)
        if isinstance(batch[0], Score):
            logits = self._forward(**inputs, use_cache=False).logits[:, -1]
            for request, logprobs in zip(batch, logits.float().log_softmax(-1), strict=True):
                yield request, logprobs[request.candidates].tolist()
        else:
            yield from self._decode(batch, inputs)

    def _decode(
        self, batch: list[Continue], inputs: dict[str, torch.Tensor]
    ) -> Iterator[tuple[Request, Reply]]:
        generated: dict[Continue, list[int]] = {request: [] for request in batch}
        draws = {request: random.Random(request.seed) for request in batch}
        cache = None
        while batch:
            output = self._forward(**inputs, **{CACHE: cache}, use_cache=True)
            cache = getattr(output, CACHE)
            tokens = next_tokens(output.logits[:, -1], batch[0], [draws[each] for each in batch])
            going = []
            for row, (request, token) in enumerate(zip(batch, tokens.tolist(), strict=True)):
                so_far = generated[request]
                so_far.append(token)
                stopped = token in self._stop_tokens
                if stopped or len(so_far) == request.max_tokens:
                    reply = decode_continuation(self.tokenizer, request.tokens, so_far, not stopped)
                    yield request, reply
                else:
                    going.append(row)
            inputs = {
                "input_ids": tokens[:, None],
                "attention_mask": torch.nn.functional.pad(
                    inputs["attention_mask"], (0, 1), value=1
                ),
                "position_ids": inputs["position_ids"][:, -1:] + 1,
            }
            if 0 < len(going) < len(batch):
                rows = torch.tensor(going, device=tokens.device)
                cache.reorder_cache(rows)
                inputs = {name: tensor[rows] for name, tensor in inputs.items()}
            batch = [batch[row] for row in going]


def _kind(request: Request) -> tuple[object, ...]:
    if isinstance(request, Score):
        return ()
    return request.temperature, request.top_p, request.top_k, request.allowed
