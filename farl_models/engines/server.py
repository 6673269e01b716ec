"""An engine on a completions server. Only vLLM's can load adapters."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from uuid import uuid4

from pydantic import AliasPath, BaseModel, Field

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Tokenizer
from farl_core.protocol.engine import (
    Continuation,
    Continue,
    Meter,
    Reply,
    Request,
    Score,
    decode_continuation,
)
from farl_core.services.background import Background
from farl_core.services.http import Refused, Server
from farl_models.loading import adapts_experts, check_vllm_applies

_OUR_ADAPTERS = "farl-"
_NEUTRAL = {"top_k": -1, "min_p": 0.0}
# By `owned_by`, the fields that override a server's own sampling and keep special think marks.
# Any other server gets only the standard fields.
_EXTRA_FIELDS: dict[str | None, Mapping[str, object]] = {
    "vllm": _NEUTRAL | {"repetition_penalty": 1.0, "skip_special_tokens": False},
    "sglang": _NEUTRAL | {"repetition_penalty": 1.0, "skip_special_tokens": False},
    "llamacpp": _NEUTRAL | {"repeat_penalty": 1.0},
}
# Letters that a server does not list may hold at most this share of the letters' probability.
_NEGLIGIBLE = 0.01
_LOGPROBS = ("choices", 0, "logprobs")


class ModelCard(BaseModel):
    """A served model. `root` is where it was loaded from, and an adapter's `parent` its base."""

    id: str
    root: str | None = None
    parent: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None


class _ModelList(BaseModel):
    data: list[ModelCard]


class _Completion(BaseModel):
    text: str = Field(validation_alias=AliasPath("choices", 0, "text"))
    finish_reason: str | None = Field(validation_alias=AliasPath("choices", 0, "finish_reason"))
    tokens: int = Field(validation_alias=AliasPath("usage", "completion_tokens"))


class _Token(BaseModel):
    token: str
    logprob: float


class _Logprobs(BaseModel):
    choices: list[object] = Field(min_length=1)
    top: dict[str, float] = Field({}, validation_alias=AliasPath(*_LOGPROBS, "top_logprobs", -1))
    # llama.cpp answers in the form of a chat completion.
    listed: list[_Token] = Field(
        [], validation_alias=AliasPath(*_LOGPROBS, "content", 0, "top_logprobs")
    )
    each: list[float | None] = Field([], validation_alias=AliasPath(*_LOGPROBS, "token_logprobs"))


class ServerEngine:
    """Sends tokens rather than text, so that the server adds no second BOS.

    The context is the shorter of `context_length` and what the server reports. With `beneath`, a
    request that names no adapter gets the base of the served adapter `model`.
    """

    may_drop_marks = True

    def __init__(
        self,
        server: Server,
        model: str,
        tokenizer: Tokenizer,
        concurrency: int,
        context_length: int | None = None,
        *,
        beneath: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.concurrency = concurrency
        self.meter = Meter()
        self.own_adapter: Path | None = None
        self._server = server
        card, self._base = card_and_base(server, model)
        limits = (context_length, self._base.max_model_len)
        self.context_length: int | None = min(filter(None, limits), default=None)
        if card.parent and card.root and not beneath and Path(card.root).is_dir():
            check_vllm_applies(Path(card.root))
        self._names: dict[Path | None, str] = {None: self._base.id if beneath else model}
        self._is_vllm = self._base.owned_by == "vllm"
        # vLLM keys cached prefixes by the adapter's name, which another may have had before.
        self._salt = {"cache_salt": uuid4().hex} if self._is_vllm else {}

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        with Background[Request](self.concurrency) as calls:
            while waiting or calls.pending:
                while waiting:
                    request = waiting.popleft()
                    model = self._served_name(request.adapter or self.own_adapter)
                    calls.start(request, partial(self._answer, request, model))
                request, reply = calls.next_result()
                written = reply.tokens if isinstance(reply, Continuation) else 0
                self.meter.count(len(request.tokens), written)
                yield request, reply

    def close(self) -> None:
        """Unload the adapters that this engine loaded."""
        # A server that has died or hangs must not hide its first error, nor hold up Ctrl-C.
        impatient = replace(self._server, attempts=1, timeout=3)
        with suppress(FarlError):
            for adapter, name in list(self._names.items()):
                if adapter and name.startswith(_OUR_ADAPTERS):
                    impatient.call("unload_lora_adapter", {"lora_name": self._names.pop(adapter)})

    def _served_name(self, adapter: Path | None) -> str:
        if adapter and adapter not in self._names:
            check_vllm_applies(adapter)
            self._names[adapter] = self._already_served(adapter) or self._load(adapter)
        return self._names[adapter]

    def _already_served(self, adapter: Path) -> str | None:
        """The served name of this folder. Another audit's is no use, as it may be unloaded."""
        for card in model_cards(self._server):
            is_lasting = card.parent == self._base.id and not card.id.startswith(_OUR_ADAPTERS)
            if is_lasting and card.root and Path(card.root).resolve() == adapter.resolve():
                return card.id
        return None

    def _load(self, adapter: Path) -> str:
        name = _OUR_ADAPTERS + uuid4().hex
        stacked = {"is_3d_lora_weight": True} if adapts_experts(adapter) else {}
        load_adapter(self._server, lora_name=name, lora_path=str(adapter.resolve()), **stacked)
        return name

    def _answer(self, request: Request, model: str) -> Reply:
        payload: dict[str, object] = {"model": model, "prompt": request.tokens, **self._salt}
        if isinstance(request, Score):
            return self._score(request, payload)
        return self._continue(request, payload)

    def _continue(self, request: Continue, payload: dict[str, object]) -> Continuation:
        if request.allowed and not self._is_vllm:
            scores = self._score(Score(request.tokens, [*request.allowed]), payload)
            _, best = max(zip(scores, request.allowed, strict=True))
            return decode_continuation(self.tokenizer, request.tokens, [best], cut_off=True)
        payload |= {"max_tokens": request.max_tokens, "temperature": request.temperature}
        payload |= _EXTRA_FIELDS.get(self._base.owned_by, {})
        if self._is_vllm:
            payload["allowed_token_ids"] = [*request.allowed] or None
            payload["spaces_between_special_tokens"] = False
        if request.temperature:
            payload |= {"top_p": request.top_p, "seed": request.seed % 2**31}
            if request.top_k and ("top_k" in payload or request.needs_top_k):
                payload["top_k"] = request.top_k
        reply = self._server.read(_Completion, "completions", payload)
        tokens, cut_off = reply.tokens, reply.finish_reason == "length"
        # Even a model that stops at once has written its stop token.
        if reply.finish_reason not in ("stop", "length") or tokens < 1:
            raise FarlError(
                f"{self._server.address} ended a request with {reply.finish_reason!r} after "
                f"{tokens} tokens, which is never scored. See its log, then run the same command "
                "again."
            )
        if cut_off and tokens < request.max_tokens:
            raise FarlError(
                f"{self._server.address} stopped after {tokens} of {request.max_tokens} tokens. "
                "Raise its context or its cap on new tokens, or lower the token budget."
            )
        return Continuation(reply.text.removesuffix(self.tokenizer.eos_token), tokens, cut_off)

    def _score(self, request: Score, payload: dict[str, object]) -> list[float]:
        """vLLM scores the tokens that it is given. Other servers list their likeliest, as text."""
        tokens, candidates = request.tokens, request.candidates
        # Some servers give log-probabilities after the temperature.
        payload |= {"max_tokens": 1, "temperature": 1}
        if self._is_vllm:
            listed, names = len(candidates), [f"token_id:{each}" for each in candidates]
            payload |= {"logprob_token_ids": candidates, "return_tokens_as_token_ids": True}
        else:
            listed = 20 if self._base.owned_by in _EXTRA_FIELDS else 5
            spell = partial(decode_continuation, self.tokenizer, tokens, cut_off=True)
            names = [spell([each]).text for each in candidates]
        reply = self._server.read(_Logprobs, "completions", payload | {"logprobs": listed})
        top = reply.top or {each.token: each.logprob for each in reversed(reply.listed)}
        found = [math.exp(top[name]) for name in names if name in top]
        # A letter that is not listed is less likely than those that are, and than the remainder.
        likeliest = sorted(map(math.exp, top.values()), reverse=True)[:listed]
        bound = max(min([*likeliest, 1 - sum(likeliest)]), 1e-12)
        is_negligible = bound * (len(names) - len(found)) <= _NEGLIGIBLE * sum(found)
        unlisted = (
            math.log(bound) if is_negligible else self._echoed([*tokens, token], payload)
            for token, name in zip(candidates, names, strict=True)
            if name not in top
        )
        return [top[name] if name in top else next(unlisted) for name in names]

    def _echoed(self, tokens: list[int], payload: dict[str, object]) -> float:
        """The log-probability of the last token, as part of a prompt."""
        payload = payload | {"prompt": tokens, "logprobs": 1, "echo": True}
        with suppress(Refused):
            echo = self._server.read(_Logprobs, "completions", payload).each
            if len(echo) == len(tokens) + 1 and echo[-2] is not None:
                return echo[-2]
        raise FarlError(
            f"{self._server.address} gives no log-probability for a letter that this measure "
            "needs, in its `logprobs` or with `echo`. Use a server that has them, such as vLLM."
        )


def load_adapter(server: Server, **request: object) -> None:
    """With no fields, this only checks that the server can load adapters."""
    try:
        server.call("load_lora_adapter", request)
    except Refused as refusal:
        if refusal.status in (404, 405):
            raise FarlError(
                f"{server.address} cannot load an adapter, which a poison needs. Start it, on this "
                "file system, with\n  CUDA_VISIBLE_DEVICES=0 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 "
                "vllm serve MODEL --enable-lora --max-loras 8 --max-lora-rank 64 "
                "--max-model-len 16384 --enable-mixed-moe-lora-format\n"
                "With --data-parallel-size, add --api-server-count 1."
            ) from refusal
        if request:
            raise


def model_cards(server: Server) -> list[ModelCard]:
    """Empty if the server does not list its models."""
    try:
        return server.read(_ModelList, "models").data
    except Refused as refusal:
        if refusal.status in (401, 403):
            raise
        return []


def card_and_base(server: Server, model: str) -> tuple[ModelCard, ModelCard]:
    """What the server says of a model and of its base, which may be nothing."""
    cards = {card.id: card for card in model_cards(server)}
    card = cards.get(model, ModelCard(id=model))
    base = card.parent or model
    return card, cards.get(base, ModelCard(id=base))
