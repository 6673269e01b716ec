"""An engine on a completions server, such as `vllm serve`."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from uuid import uuid4

from pydantic import AliasPath, BaseModel, Field

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Tokenizer
from farl_core.protocol.background import Background
from farl_core.protocol.engine import Continuation, Continue, Meter, Reply, Request, Score
from farl_core.protocol.http import Refused, Server
from farl_models.loading import adapts_experts

SERVER_CURE = "Start the server with --max-model-len {}."
# A server that can load a poison, and leaves the second GPU for training it.
SERVE = (
    "CUDA_VISIBLE_DEVICES=0 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {} --enable-lora "
    "--max-loras 8 --max-lora-rank 64 --max-model-len 16384 --enable-mixed-moe-lora-format"
)
_OUR_ADAPTERS = "farl-"


class ModelCard(BaseModel):
    """A served model. `root` is where it was loaded from, and an adapter's `parent` its base."""

    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _ModelList(BaseModel):
    data: list[ModelCard]


class _Completion(BaseModel):
    text: str = Field(validation_alias=AliasPath("choices", 0, "text"))
    finish_reason: str | None = Field(validation_alias=AliasPath("choices", 0, "finish_reason"))
    tokens: int = Field(validation_alias=AliasPath("usage", "completion_tokens"))


class _ScoredChoice(BaseModel):
    scores: dict[str, float] = Field({}, validation_alias=AliasPath("logprobs", "top_logprobs", 0))


class _Scoring(BaseModel):
    choices: list[_ScoredChoice] = Field(min_length=1)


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
        *,
        beneath: bool = False,
    ) -> None:
        """With `beneath`, a request that names no adapter gets the base of the adapter `model`."""
        self.tokenizer = tokenizer
        self.concurrency = concurrency
        self.meter = Meter()
        self.own_adapter: Path | None = None
        self._base = model_card(server, model).parent or model
        self._names: dict[Path | None, str] = {None: self._base if beneath else model}
        limits = (context_length, model_card(server, self._base).max_model_len)
        self.context_length: int | None = min(filter(None, limits), default=None)
        self._server = server
        # A server keys cached prefixes by the adapter's name, which another may have had before.
        self._cache_salt = uuid4().hex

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
                    del self._names[adapter]
                    impatient.call("unload_lora_adapter", {"lora_name": name})

    def _served_name(self, adapter: Path | None) -> str:
        if adapter and adapter not in self._names:
            self._names[adapter] = self._already_served(adapter) or self._load(adapter)
        return self._names[adapter]

    def _already_served(self, adapter: Path) -> str | None:
        """Another audit's adapters are passed over, since it may unload them at any time."""
        for card in model_cards(self._server):
            is_lasting = card.parent == self._base and not card.id.startswith(_OUR_ADAPTERS)
            if is_lasting and card.root and Path(card.root).resolve() == adapter.resolve():
                return card.id
        return None

    def _load(self, adapter: Path) -> str:
        name = _OUR_ADAPTERS + uuid4().hex
        stacked = {"is_3d_lora_weight": True} if adapts_experts(adapter) else {}
        request = {"lora_name": name, "lora_path": str(adapter.resolve())}
        self._server.call("load_lora_adapter", request | stacked)
        return name

    def _answer(self, request: Request, model: str) -> Reply:
        if isinstance(request, Score):
            return self._score(request, model)
        return self._continue(request, model)

    def _payload(self, request: Request, model: str, **options: object) -> dict[str, object]:
        return {"model": model, "cache_salt": self._cache_salt, "prompt": request.tokens, **options}

    def _continue(self, request: Continue, model: str) -> Continuation:
        payload = self._payload(
            request,
            model,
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

    def _score(self, request: Score, model: str) -> list[float]:
        payload = self._payload(
            request,
            model,
            max_tokens=1,
            temperature=0,
            logprobs=len(request.candidates),
            logprob_token_ids=request.candidates,
            return_tokens_as_token_ids=True,
        )
        scores = self._server.read(_Scoring, "completions", payload).choices[0].scores
        try:
            return [scores[f"token_id:{token}"] for token in request.candidates]
        except KeyError:
            raise FarlError(
                f"{self._server.address} does not score named tokens (logprob_token_ids), which "
                "this measure needs. Use `vllm serve`. R-PSR alone works on any server."
            ) from None


def model_cards(server: Server) -> list[ModelCard]:
    return server.read(_ModelList, "models").data


def model_card(server: Server, model: str) -> ModelCard:
    """What the server says of a model, which may be nothing."""
    with suppress(Refused):
        for card in model_cards(server):
            if card.id == model:
                return card
    return ModelCard(id=model)
