"""Starting and stopping the engine that a `farl` command runs on."""

import asyncio
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias
from uuid import uuid4

import torch

from farl_core.engine import Engine
from farl_core.errors import FarlError
from farl_core.http import Refused, Server
from farl_study.options import Backend, EngineOptions
from farl_torch.engine import TransformersEngine
from farl_torch.models import ModelSource, default_device, with_adapter
from lm_eval_tasks.engines.adapters import check_adapter_acts, probe
from lm_eval_tasks.engines.server import ServerEngine

# Gives the base model's engine under an adapter, or under none. Earlier engines are then spent.
UnderAdapter: TypeAlias = Callable[[Path | None], Engine]

_HF_BATCH_SIZE = 32
_SERVER_CONCURRENCY = 256
_NUMERIC_ARGUMENTS = ("quantization", "kv_cache_dtype", "hf_overrides")


def settle_backend(options: EngineOptions) -> EngineOptions:
    """Replace `auto` by a backend, and refuse options that this backend would ignore."""
    has_vllm = find_spec("vllm") is not None
    backend = options.backend
    if backend is Backend.AUTO:
        fast = Backend.VLLM if has_vllm and torch.cuda.is_available() else Backend.HF
        backend = Backend.SERVER if options.base_url else fast
    if backend is Backend.VLLM and not has_vllm:
        raise FarlError('vLLM is not installed. Run `pip install ".[vllm]"`, or use --backend hf.')
    if (backend is Backend.SERVER) != bool(options.base_url):
        raise FarlError(f"--base-url and --backend {Backend.SERVER} go together. Give both.")
    parallel = max(options.tensor_parallel_size, options.data_parallel_size) > 1
    if backend is not Backend.VLLM and (parallel or options.vllm_args):
        raise FarlError(
            f"--vllm-args and the parallel sizes are vLLM's, and the backend is {backend}. "
            "Leave them out, or use --backend vllm."
        )
    return replace(options, backend=backend)


def numerics(options: EngineOptions) -> dict[str, str]:
    """The settings that change a model's outputs, rather than its speed."""
    given = {"dtype": options.dtype, **options.vllm_args}
    return {name: str(given[name]) for name in ("dtype", *_NUMERIC_ARGUMENTS) if name in given}


@dataclass
class Runner:
    """A model whose engine starts at its first use, and gives up its memory on `close()`.

    `adapter_rank` is the highest rank that it must serve, or 0 for no adapter.
    """

    source: ModelSource
    options: EngineOptions
    adapter_rank: int = 0
    device: torch.device = field(default_factory=default_device)
    _running: ExitStack = field(default_factory=ExitStack)
    _under: UnderAdapter | None = None
    _current: tuple[Path | None, Engine] | None = None

    def original(self) -> Engine:
        """The model under test, with its own adapter if it is one."""
        adapter = self.source.adapter
        if adapter and not (self._current and self._current[0] == adapter):
            base = probe(self.under(None))
            check_adapter_acts(self.source.name, probe(self.under(adapter)), base)
        return self.under(adapter)

    def under(self, adapter: Path | None) -> Engine:
        if self._under is None:
            self._under = self._running.enter_context(_START[self.options.backend](self))
        if self._current is None or self._current[0] != adapter:
            self._current = adapter, self._under(adapter)
        return self._current[1]

    def close(self) -> None:
        self._under = self._current = None
        self._running.close()
        free_memory()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def _start_hf(runner: Runner) -> Iterator[UnderAdapter]:
    base = runner.source.load_base(runner.device, runner.options.dtype)
    tokenizer = runner.source.load_tokenizer()
    model = base

    def under(adapter: Path | None) -> Engine:
        nonlocal model
        if model is not base:
            model.unload()
        model = with_adapter(base, adapter) if adapter else base
        return TransformersEngine(model, tokenizer, runner.options.batch_size or _HF_BATCH_SIZE)

    yield under
    # An engine that a caller still holds must not keep the weights alive.
    base.to("meta")


@contextmanager
def _start_vllm(runner: Runner) -> Iterator[UnderAdapter]:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # Looking for a GPU has already touched CUDA, which a forked engine cannot survive.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    from vllm import AsyncEngineArgs, EngineArgs, LLMEngine
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.async_llm import AsyncLLM

    from lm_eval_tasks.engines.vllm import VllmEngine, VllmReplicas, lora_rank_limit

    source, options = runner.source, runner.options
    tokenizer = source.load_tokenizer()
    arguments: dict[str, Any] = {
        "model": source.base,
        "revision": source.revision,
        "trust_remote_code": source.trust_remote_code,
        "dtype": options.dtype,
        "tensor_parallel_size": options.tensor_parallel_size,
        "data_parallel_size": options.data_parallel_size,
        "max_num_seqs": options.batch_size,
        "disable_log_stats": True,
    }
    if runner.adapter_rank:
        arguments |= {"enable_lora": True, "max_lora_rank": lora_rank_limit(runner.adapter_rank)}
    arguments |= options.vllm_args
    if unknown := arguments.keys() - EngineArgs.__dataclass_fields__.keys():
        raise FarlError(f"vLLM has no engine argument {min(unknown)}. Correct --vllm-args.")
    adapter_ids = count(1)

    def lora(adapter: Path | None) -> Any:
        return adapter and LoRARequest(uuid4().hex, next(adapter_ids), str(adapter.resolve()))

    if arguments["data_parallel_size"] > 1:
        with asyncio.Runner() as events:
            loop = events.get_loop()
            replicas = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
            try:
                yield lambda adapter: VllmReplicas(replicas, loop, tokenizer, lora(adapter))
            finally:
                replicas.shutdown()
    else:
        llm_engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        try:
            yield lambda adapter: VllmEngine(llm_engine, tokenizer, lora(adapter))
        finally:
            llm_engine.engine_core.shutdown()


def server_for(options: EngineOptions) -> Server:
    key = os.environ.get("VLLM_API_KEY")
    url = str(options.base_url).rstrip("/").removesuffix("/completions")
    return Server(url, {"Authorization": f"Bearer {key}"} if key else {})


def check_server_takes_adapters(options: EngineOptions) -> None:
    """An empty request is refused either way, but only a missing route answers 404."""
    try:
        server_for(options).call("load_lora_adapter", {})
    except Refused as refusal:
        if refusal.status == 404:
            raise FarlError(
                "The server cannot load the poison. Start it, on this file system, with\n"
                "  VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve MODEL --enable-lora "
                "--max-lora-rank 64"
            ) from refusal


@contextmanager
def _start_server(runner: Runner) -> Iterator[UnderAdapter]:
    source, server = runner.source, server_for(runner.options)
    tokenizer = source.load_tokenizer()
    cards = [card for card in server.call("models").json()["data"] if not card.get("parent")]
    names = {source.name, source.base}
    served = next((card["id"] for card in cards if {card["id"], card.get("root")} & names), None)
    if served is None:
        raise FarlError(
            f"{server.address} serves {', '.join(card['id'] for card in cards)}, not "
            f"{source.base}. Give --model the hub id or path that the server was started with."
        )
    concurrency = runner.options.batch_size or _SERVER_CONCURRENCY
    loaded: list[str] = []

    def under(adapter: Path | None) -> Engine:
        if adapter:
            loaded.append(f"farl-{uuid4().hex}")
            request = {"lora_name": loaded[-1], "lora_path": str(adapter.resolve())}
            server.call("load_lora_adapter", request)
        return ServerEngine(server, loaded[-1] if adapter else served, tokenizer, concurrency)

    yield under
    for name in loaded:
        # A server that has died holds no adapters, and its first error is the one to show.
        with suppress(FarlError):
            replace(server, attempts=1).call("unload_lora_adapter", {"lora_name": name})


_START = {Backend.HF: _start_hf, Backend.VLLM: _start_vllm, Backend.SERVER: _start_server}
