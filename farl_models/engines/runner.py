"""Starting and stopping the engine that a model runs on."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import torch

from farl_core.errors import FarlError, option
from farl_core.protocol.engine import Engine, Score, ask
from farl_core.protocol.options import ProtocolOptions, context_needed
from farl_core.questions import Question
from farl_core.services.http import Server
from farl_models.batches import default_device, free_memory, release_memory
from farl_models.engines.hf import TransformersEngine
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.server import ServerEngine, model_cards
from farl_models.loading import ModelSource, adapter_rank, check_vllm_applies
from farl_models.long_rope import check_long_factors, least_context

_SERVER_CONCURRENCY = 256
# vLLM's default of 5 seconds may end while it still holds the GPU on which a poison will train.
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
    an engine that is already running elsewhere, in place of a new one. `max_model_len` is vLLM's
    context, which is the model's whole context if None.
    """

    source: ModelSource
    options: EngineOptions
    device: torch.device = field(default_factory=default_device)
    poison_rank: int = 0
    start: Callable[["Runner", ExitStack], BaseEngine] | None = None
    max_model_len: int | None = None
    _running: ExitStack = field(default_factory=ExitStack, init=False)
    _engine: Engine | None = field(default=None, init=False)

    def size_context(self, questions: Iterable[Question], options: ProtocolOptions) -> None:
        """vLLM will not start without cache for one whole context, which may outweigh the model."""
        if self.options.backend is Backend.VLLM:
            config, tokenizer = self.source.config(), self.source.load_tokenizer()
            max_tokens, least = options.decoding.max_tokens, least_context(config)
            needed = max(context_needed(tokenizer, questions, max_tokens, options.prompting), least)
            whole = getattr(config.get_text_config(), "max_position_embeddings", 0)
            # Left to itself, vLLM gives a LongRoPE model only its short context.
            self.max_model_len = min(needed, whole) if least or needed < whole else None

    def check_room_for_a_copy(self, advice: str, margin: float = 1.0) -> None:
        """For an engine that is not ours to stop, and so keeps its memory while a poison trains."""
        dtype = getattr(torch, self.options.dtype)
        needed = margin * self.source.skeleton().num_parameters() * dtype.itemsize
        if needed > (free := free_memory(self.device)):
            raise FarlError(
                f"The poison trains on a second copy of the model, which needs {needed / 1e9:.1f} "
                f"GB, and {self.device} has {free / 1e9:.1f} GB free. {advice}"
            )

    def engine(self) -> Engine:
        """The model under test, with its own adapter if it is one."""
        if self._engine is None:
            engine = (self.start or _START[self.options.backend])(self, self._running)
            if adapter := self.source.adapter:
                check_adapter_acts(self.source.name, engine, engine, adapter)
                engine.own_adapter = adapter
            self._engine = engine
        return self._engine

    def close(self) -> None:
        self._engine = None
        self._running.close()
        release_memory()


def check_adapter_acts(
    name: str, base: Engine, adapted: Engine, folder: Path | None = None
) -> None:
    """Engines load an adapter for other modules without an error, so compare a few scores."""
    tokens = base.tokenizer.encode("Which one is it? It is (A", add_special_tokens=False)
    probe = Score(tokens[:-1], sorted(set(tokens))[:4])
    if ask(adapted, [replace(probe, adapter=folder)]) == ask(base, [probe]):
        raise FarlError(
            f"The adapter {name} changes nothing, so the numbers would be the base model's. "
            "Either its module names do not match this model's, or it was never trained. "
            "Load it on the model that it was trained on."
        )


def _start_hf(runner: Runner, running: ExitStack) -> BaseEngine:
    model = runner.source.load_base(runner.device, runner.options.dtype)
    # An engine that a caller still holds must not keep the weights alive.
    running.callback(model.to, "meta")
    engine = TransformersEngine(model, runner.source.load_tokenizer(), runner.options.batch_size)
    return running.enter_context(closing(engine))


def _start_vllm(runner: Runner, running: ExitStack) -> BaseEngine:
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
        "max_model_len": runner.max_model_len,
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
    # Under its default usage context, vLLM does not size its batches to the GPU.
    offline = UsageContext.LLM_CLASS
    if arguments["data_parallel_size"] > 1:
        loop = running.enter_context(asyncio.Runner()).get_loop()
        replicas = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments), usage_context=offline)
        running.callback(replicas.shutdown, _SHUTDOWN_SECONDS)
        return VllmReplicas(replicas, loop, tokenizer)
    llm_engine = LLMEngine.from_engine_args(EngineArgs(**arguments), usage_context=offline)
    running.callback(llm_engine.engine_core.shutdown, _SHUTDOWN_SECONDS)
    return VllmEngine(llm_engine, tokenizer)


def server_for(options: EngineOptions) -> Server:
    key = os.environ.get("VLLM_API_KEY")
    url = str(options.base_url).rstrip("/").removesuffix("/completions")
    return Server(url, {"Authorization": f"Bearer {key}"} if key else {})


def _start_server(runner: Runner, running: ExitStack) -> BaseEngine:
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
    check_long_factors(source.config(), engine.context_length)
    return running.enter_context(closing(engine))


_START = {Backend.HF: _start_hf, Backend.VLLM: _start_vllm, Backend.SERVER: _start_server}
