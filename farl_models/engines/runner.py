"""Starting and stopping the engine that a model runs on."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import torch

from farl_core.errors import FarlError, option
from farl_core.protocol.context import context_needed
from farl_core.protocol.engine import Engine
from farl_core.protocol.options import ProtocolOptions
from farl_core.questions import Question
from farl_core.services.http import Server
from farl_models.devices import default_device, free_memory, release_memory
from farl_models.engines.adapters import check_adapter_acts, check_vllm_applies, probe
from farl_models.engines.hf import TransformersEngine
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.server import SERVER_CURE, ServerEngine, load_adapter, model_cards
from farl_models.loading import ModelSource, adapter_rank
from farl_models.long_rope import check_long_factors, least_context

_SERVER_CONCURRENCY = 256
# After its own 5 seconds, vLLM may still hold the GPU on which a poison is about to train.
_SHUTDOWN_SECONDS = 120
# vLLM reserves GPU memory for `max_loras` adapters of the highest rank. This bounds their product.
_LORA_RANKS_AT_ONCE = 256


class BaseEngine(Engine, Protocol):
    """An engine on a base model. A request that names no adapter gets `own_adapter`, if set."""

    own_adapter: Path | None


def settle_backend(options: EngineOptions) -> EngineOptions:
    """Replace `auto` by a backend, and refuse options that this backend would ignore."""
    has_vllm = find_spec("vllm") is not None
    backend = options.backend
    if backend is Backend.AUTO:
        fast = Backend.VLLM if has_vllm and torch.cuda.is_available() else Backend.HF
        backend = Backend.SERVER if options.base_url else fast
    if backend is Backend.VLLM and not has_vllm:
        raise FarlError(
            f"vLLM is not installed. Install FARL's `vllm` extra, or use {option('backend', 'hf')}."
        )
    if (backend is Backend.SERVER) != bool(options.base_url):
        raise FarlError(
            f"{option('base_url')} and {option('backend', Backend.SERVER.value)} go together. "
            "Give both."
        )
    if options.served_name and not options.base_url:
        raise FarlError(f"{option('served_name')} needs {option('base_url')}.")
    parallel = max(options.tensor_parallel_size, options.data_parallel_size) > 1
    if backend is not Backend.VLLM and (parallel or options.more_vllm_arguments()):
        raise FarlError(
            f"{option('vllm_args')} and the parallel sizes are vLLM's, and the backend is "
            f"{backend}. Leave them out, or use {option('backend', 'vllm')}."
        )
    return replace(options, backend=backend)


@dataclass
class Runner:
    """A model whose engine starts at its first use, and gives up its memory on `close()`.

    `poison_rank` is the rank of the poisons that it must serve, or 0 for none. `start` gives
    an engine that is already running elsewhere, in place of a new one. `context` is how many
    tokens a sequence needs, if that is known.
    """

    source: ModelSource
    options: EngineOptions
    device: torch.device = field(default_factory=default_device)
    poison_rank: int = 0
    start: Callable[["Runner"], AbstractContextManager[BaseEngine]] | None = None
    context: int | None = None
    _running: ExitStack = field(default_factory=ExitStack)
    _engine: Engine | None = None

    def with_room_for(self, poison_rank: int) -> "Runner":
        return Runner(self.source, self.options, self.device, poison_rank, self.start, self.context)

    def size_context(self, questions: Iterable[Question], options: ProtocolOptions) -> None:
        """vLLM will not start without cache for one whole context, which may outweigh the model."""
        if self.options.backend is Backend.VLLM:
            tokenizer = self.source.load_tokenizer()
            self.context = context_needed(
                tokenizer, questions, options.decoding.max_tokens, options.prompting
            )

    def check_room_for_a_copy(self, cure: str, margin: float = 1.0) -> None:
        """For an engine that is not ours to stop, and so keeps its memory while a poison trains."""
        dtype = getattr(torch, self.options.dtype)
        needed = margin * self.source.skeleton().num_parameters() * dtype.itemsize
        if needed > (free := free_memory(self.device)):
            raise FarlError(
                f"The poison trains on a second copy of the model, which needs {needed / 1e9:.1f} "
                f"GB, and {self.device} has {free / 1e9:.1f} GB free. {cure}"
            )

    def engine(self) -> Engine:
        """The model under test, with its own adapter if it is one."""
        if self._engine is None:
            start = self.start or _START[self.options.backend]
            engine = self._running.enter_context(start(self))
            if adapter := self.source.adapter:
                check_adapter_acts(self.source.name, probe(engine, adapter), probe(engine))
                engine.own_adapter = adapter
            self._engine = engine
        return self._engine

    def close(self) -> None:
        self._engine = None
        self._running.close()
        release_memory()


@contextmanager
def _start_hf(runner: Runner) -> Iterator[BaseEngine]:
    model = runner.source.load_base(runner.device, runner.options.dtype)
    engine = TransformersEngine(model, runner.source.load_tokenizer(), runner.options.batch_size)
    with closing(engine):
        yield engine
    # An engine that a caller still holds must not keep the weights alive.
    model.to("meta")


def max_model_len(runner: Runner) -> int | None:
    """None leaves it to vLLM, which takes the model's whole context unless it has LongRoPE."""
    config = runner.source.config()
    whole = getattr(config.get_text_config(), "max_position_embeddings", 0)
    least = least_context(config)
    wanted = min(max(runner.context or whole, least), whole)
    return wanted if least or wanted < whole else None


@contextmanager
def _start_vllm(runner: Runner) -> Iterator[BaseEngine]:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # Looking for a GPU has already touched CUDA, which a forked engine cannot survive.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    from vllm import AsyncEngineArgs, EngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    from farl_models.engines.vllm import VllmEngine, VllmReplicas, lora_rank_limit

    source, options = runner.source, runner.options
    if source.adapter:
        check_vllm_applies(source.adapter)
    tokenizer = source.load_tokenizer()
    arguments: dict[str, Any] = {
        "model": source.base,
        "revision": source.revision,
        "trust_remote_code": source.trust_remote_code,
        "dtype": options.dtype,
        "tensor_parallel_size": options.tensor_parallel_size,
        "data_parallel_size": options.data_parallel_size,
        "max_model_len": max_model_len(runner),
        "max_num_seqs": options.batch_size,
        "disable_log_stats": True,
    }
    # A poison holds the model's own adapter too.
    if rank := runner.poison_rank + (adapter_rank(source.adapter) if source.adapter else 0):
        arguments |= {"enable_lora": True, "max_lora_rank": lora_rank_limit(rank)}
        if runner.poison_rank:
            arguments["max_loras"] = max(3, _LORA_RANKS_AT_ONCE // max(16, lora_rank_limit(rank)))
        # Without this, vLLM takes PEFT's stacked experts in only a few families.
        arguments["enable_mixed_moe_lora_format"] = True
    arguments |= options.more_vllm_arguments()
    if unknown := arguments.keys() - EngineArgs.__dataclass_fields__.keys():
        raise FarlError(
            f"vLLM has no engine argument {min(unknown)}. Correct {option('vllm_args')}."
        )
    # vLLM sizes its batches to the GPU only for a use that it knows.
    offline = UsageContext.LLM_CLASS
    if arguments["data_parallel_size"] > 1:
        with asyncio.Runner() as events:
            loop = events.get_loop()
            replicas = AsyncLLM.from_engine_args(
                AsyncEngineArgs(**arguments), usage_context=offline
            )
            try:
                yield VllmReplicas(replicas, loop, tokenizer)
            finally:
                replicas.shutdown(_SHUTDOWN_SECONDS)
    else:
        llm_engine = LLMEngine.from_engine_args(EngineArgs(**arguments), usage_context=offline)
        try:
            yield VllmEngine(llm_engine, tokenizer)
        finally:
            llm_engine.engine_core.shutdown(_SHUTDOWN_SECONDS)


def server_for(options: EngineOptions) -> Server:
    key = os.environ.get("VLLM_API_KEY")
    url = str(options.base_url).rstrip("/").removesuffix("/completions")
    return Server(url, {"Authorization": f"Bearer {key}"} if key else {})


def check_server_takes_adapters(options: EngineOptions) -> None:
    load_adapter(server_for(options), {})


@contextmanager
def _start_server(runner: Runner) -> Iterator[BaseEngine]:
    source, server, name = runner.source, server_for(runner.options), runner.options.served_name
    cards = [card for card in model_cards(server) if not card.parent]
    names = {name} if name else {source.name, source.base}
    served = next((card.id for card in cards if {card.id, card.root} & names), None)
    if cards and served is None:
        raise FarlError(
            f"{server.address} serves {', '.join(card.id for card in cards)}, not "
            f"{name or source.base}. If one of those is this model, give it as "
            f"{option('served_name')}."
        )
    concurrency = runner.options.batch_size or _SERVER_CONCURRENCY
    engine = ServerEngine(
        server, served or name or source.name, source.load_tokenizer(), concurrency
    )
    check_long_factors(source.config(), engine.context_length, SERVER_CURE)
    with closing(engine):
        yield engine


_START = {Backend.HF: _start_hf, Backend.VLLM: _start_vllm, Backend.SERVER: _start_server}
