"""An engine on a completions server, such as `vllm serve`."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any
from uuid import uuid4

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Tokenizer
from farl_core.protocol.engine import Continuation, Continue, Meter, Reply, Request, Score
from farl_core.protocol.http import Refused, Server


class ServerEngine:
    """Sends tokens rather than text, so that the server adds no second BOS.

    The context is the shorter of `context_length` and what the server reports.
    """

    may_drop_marks = True

    def __init__(
        self,
        server: Server,
        model: str,
        tokenizer: Tokenizer,
        concurrency: int,
        context_length: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.concurrency = concurrency
        self.meter = Meter()
        cards = model_cards(server)
        self._model, self._base = model, cards.get(model, {}).get("parent") or model
        self.has_adapter = self._base != model
        limits = (context_length, cards.get(self._base, {}).get("max_model_len"))
        self.context_length: int | None = min(filter(None, limits), default=None)
        self._server = server
        # A server keys cached prefixes by the adapter's name, which another may have had before.
        self._cache_salt = uuid4().hex

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        running: dict[Future[Reply], Request] = {}
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            while waiting or running:
                while waiting:
                    request = waiting.popleft()
                    running[pool.submit(self._answer, request)] = request
                done, _ = wait(running, return_when=FIRST_COMPLETED)
                # Failures last, so that what has finished is kept.
                for future in sorted(done, key=lambda future: future.exception() is not None):
                    request, reply = running.pop(future), future.result()
                    written = reply.tokens if isinstance(reply, Continuation) else 0
                    self.meter.count(len(request.tokens), written)
                    yield request, reply
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _answer(self, request: Request) -> Reply:
        return self._score(request) if isinstance(request, Score) else self._continue(request)

    def _complete(self, request: Request, **options: object) -> Any:
        model = self._base if request.without_adapter else self._model
        payload = {"model": model, "cache_salt": self._cache_salt, "prompt": request.tokens}
        return self._server.call("completions", payload | options).json()

    def _continue(self, request: Continue) -> Continuation:
        response = self._complete(
            request,
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            seed=request.seed % 2**31,
            allowed_token_ids=list(request.allowed) or None,
            # Left out, these would come from the model's generation_config.json.
            top_k=request.top_k,
            min_p=0.0,
            repetition_penalty=1.0,
            # Think marks may be special tokens.
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
        )
        choice, tokens = response["choices"][0], response["usage"]["completion_tokens"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise FarlError(
                f"{self._server.address} ended a request with {choice['finish_reason']!r}. "
                "See its log, then run the same command again."
            )
        cut_off = choice["finish_reason"] == "length"
        if cut_off and tokens < request.max_tokens:
            raise FarlError(
                f"{self._server.address} stopped after {tokens} of {request.max_tokens} tokens. "
                "Raise its context or its cap on new tokens, or lower the token budget."
            )
        return Continuation(choice["text"].removesuffix(self.tokenizer.eos_token), tokens, cut_off)

    def _score(self, request: Score) -> list[float]:
        response = self._complete(
            request,
            max_tokens=1,
            temperature=0,
            logprobs=len(request.candidates),
            logprob_token_ids=request.candidates,
            return_tokens_as_token_ids=True,
        )
        try:
            (scores,) = response["choices"][0]["logprobs"]["top_logprobs"]
            return [scores[f"token_id:{token}"] for token in request.candidates]
        except (KeyError, TypeError, ValueError):
            raise FarlError(
                f"{self._server.address} does not score named tokens (logprob_token_ids), which "
                "this measure needs. Use `vllm serve`. R-PSR alone works on any server."
            ) from None


def model_cards(server: Server) -> dict[str, dict[str, Any]]:
    try:
        return {card["id"]: card for card in server.call("models").json()["data"]}
    except Refused:
        return {}
