"""Engines on vLLM, in this process."""

import asyncio
from collections import deque
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Tokenizer
from farl_core.protocol.engine import Meter, Reply, Request, Score, decode_continuation
from farl_models.loading import adapter_rank, adapts_experts, check_vllm_applies
from farl_models.long_rope import check_long_factors

# An engine keeps each adapter's weights by its id, and lm-eval gives its own adapter the id 1.
_adapter_ids = count(2)


def lora_request(adapter: Path) -> Any:
    """vLLM keys cached prefixes by an adapter's name, so each gets a new one."""
    return LoRARequest(
        uuid4().hex,
        next(_adapter_ids),
        str(adapter.resolve()),
        is_3d_lora_weight=adapts_experts(adapter),
    )


class VllmEngine:
    """Feeds an `LLMEngine` request by request, so that its batch never drains between stages."""

    may_drop_marks = False

    def __init__(self, llm_engine: Any, tokenizer: Tokenizer) -> None:
        config = llm_engine.vllm_config
        self.tokenizer = tokenizer
        self.context_length: int | None = config.model_config.max_model_len
        check_long_factors(config.model_config.hf_config, self.context_length)
        slots = config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        # Extra requests wait, so that a freed slot is filled in the same step.
        self.concurrency: int = slots + slots // 4
        self.own_adapter: Path | None = None
        self.meter = Meter()
        self._llm_engine = llm_engine
        self._lora_requests: dict[Path, Any] = {}

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        running: dict[str, Request] = {}
        try:
            while waiting or running:
                while waiting:
                    arguments = self._arguments(request := waiting.popleft())
                    running[arguments["request_id"]] = request
                    self._llm_engine.add_request(params=sampling_params(request), **arguments)
                for output in self._llm_engine.step():
                    request = running.pop(output.request_id)
                    yield request, self._reply(request, output)
        finally:
            if running:
                self._llm_engine.abort_request(list(running))

    def _arguments(self, request: Request) -> dict[str, Any]:
        adapter = request.adapter or self.own_adapter
        if adapter and adapter not in self._lora_requests:
            check_vllm_applies(adapter)
            check_room_for_rank(adapter_rank(adapter), self._llm_engine.vllm_config.lora_config)
            self._lora_requests[adapter] = lora_request(adapter)
        return {
            "request_id": uuid4().hex,
            "prompt": tokens_input(request.tokens),
            "lora_request": adapter and self._lora_requests[adapter],
        }

    def _reply(self, request: Request, output: Any) -> Reply:
        (completion,) = output.outputs
        if completion.finish_reason not in ("stop", "length"):
            raise FarlError(f"vLLM ended a request with {completion.finish_reason!r}. See its log.")
        read = len(request.tokens) - (output.num_cached_tokens or 0)
        self.meter.count(read, 0 if isinstance(request, Score) else len(completion.token_ids))
        if isinstance(request, Score):
            return [completion.logprobs[0][token].logprob for token in request.candidates]
        cut_off = completion.finish_reason == "length"
        return decode_continuation(self.tokenizer, request.tokens, [*completion.token_ids], cut_off)


class VllmReplicas(VllmEngine):
    """Feeds an `AsyncLLM`, the only one of vLLM's classes that balances data-parallel replicas."""

    def __init__(self, llm: Any, loop: asyncio.AbstractEventLoop, tokenizer: Tokenizer) -> None:
        super().__init__(llm, tokenizer)
        self._loop = loop

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        running: set[asyncio.Task[tuple[Request, Reply]]] = set()
        try:
            while waiting or running:
                while waiting:
                    running.add(self._loop.create_task(self._answer(waiting.popleft())))
                first = asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                done, running = self._loop.run_until_complete(first)
                yield from (task.result() for task in done)
        finally:
            for task in running:
                task.cancel()

    async def _answer(self, request: Request) -> tuple[Request, Reply]:
        outputs = self._llm_engine.generate(
            sampling_params=sampling_params(request), **self._arguments(request)
        )
        (output,) = [output async for output in outputs]
        return request, self._reply(request, output)


def sampling_params(request: Request) -> Any:
    # We decode the tokens ourselves, and want no output before the last.
    common = {"detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
    if isinstance(request, Score):
        # One generated token, unlike a log-likelihood, reads the prefix cache. The letters are
        # named because a top-k list can miss one.
        return SamplingParams(
            max_tokens=1, temperature=0, logprob_token_ids=request.candidates, **common
        )
    return SamplingParams(
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        seed=request.seed,
        allowed_token_ids=list(request.allowed) or None,
        **common,
    )


def check_room_for_rank(rank: int, lora_config: Any) -> None:
    if rank > (lora_config.max_lora_rank if lora_config else 0):
        raise FarlError(
            f"vLLM was started without room for an adapter of rank {rank}. Add "
            f"enable_lora=True,max_lora_rank={lora_rank_limit(rank)} to --model_args."
        )


def lora_rank_limit(rank: int) -> int:
    """The smallest `max_lora_rank` that vLLM accepts and that serves this rank."""
    return next((limit for limit in (8, 16, 32, 64, 128, 256, 320, 512) if limit >= rank), rank)
