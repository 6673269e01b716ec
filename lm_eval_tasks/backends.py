"""The engine behind each of lm-eval's backends.

lm-eval's own `generate_until` is passed by. It caches without regard to the model, cuts long
prompts from the left, stops at default strings, and drops thoughts and special tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from lm_eval.api.model import LM
from peft import PeftModel
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from farl_core.errors import FarlError
from farl_core.protocol.engine import Engine
from farl_core.protocol.http import Server
from farl_models.engines.adapters import check_adapter_acts, probe
from farl_models.engines.hf import TransformersEngine
from farl_models.engines.server import SERVER_CURE, ServerEngine, model_card
from farl_models.long_rope import check_long_factors
from lm_eval_tasks.upstream import server_concurrency

# What lm-eval stores for a server when the user gives no max_length.
_ASSUMED_SERVER_CONTEXT = 2047


class LiveModel(ABC):
    """The model that lm-eval has loaded."""

    def __init__(self, lm: LM) -> None:
        self.lm = lm

    @abstractmethod
    def names(self) -> dict[str, object]:
        """Its `pretrained`, `revision` and `peft`, as `hf` calls them. None where unknown."""

    @abstractmethod
    def engine(self) -> Engine:
        """The model as it was loaded, with its adapter if it has one."""

    @abstractmethod
    def without_adapter(self) -> AbstractContextManager[Engine]:
        """The model beneath its adapter."""


def live_model(lm: LM) -> LiveModel:
    # By name, since importing a backend's class needs that backend installed.
    kinds = {kind.__name__ for kind in type(lm).__mro__}
    if "HFLM" in kinds and lm.backend == "causal":
        return LiveHf(lm)
    if "VLLM" in kinds and hasattr(lm, "lora_request"):
        if lm.data_parallel_size > 1:
            raise FarlError(
                "With data_parallel_size, lm-eval loads the model anew for every batch of "
                "requests, and these tasks send many. Run `vllm serve --data-parallel-size N` "
                "with --model local-completions, or `farl audit --data-parallel-size N`."
            )
        return LiveVllm(lm)
    if "LocalCompletionsAPI" in kinds and "LocalChatCompletion" not in kinds:
        return LiveServer(lm)
    raise FarlError(
        f"The FARL tasks cannot run on {type(lm).__name__}: they prefill a causal model's thought. "
        "Use --model vllm, hf or local-completions."
    )


class LiveHf(LiveModel):
    def names(self) -> dict[str, object]:
        lm = self.lm
        pretrained = lm.pretrained if isinstance(lm.pretrained, str) else None
        return {"pretrained": pretrained, "revision": pretrained and lm.revision, "peft": lm.peft}

    @property
    def batch_size(self) -> int:
        """1 is what lm-eval passes when the user names no size."""
        chosen = isinstance(self.lm.batch_size, int) and self.lm.batch_size > 1
        return int(self.lm.batch_size if chosen else self.lm.max_batch_size)

    def engine(self) -> Engine:
        lm, engine = self.lm, self._engine()
        if isinstance(lm.model, PeftModel):
            with self.without_adapter() as bare:
                base = probe(bare)
            check_adapter_acts(lm.peft or lm.model.active_adapter, probe(engine), base)
        return engine

    @contextmanager
    def without_adapter(self) -> Iterator[Engine]:
        with self.lm.model.disable_adapter():
            yield self._engine()

    def _engine(self) -> Engine:
        lm = self.lm
        return TransformersEngine(lm.model, lm.tokenizer, self.batch_size, lm.max_length)


class LiveVllm(LiveModel):
    def __init__(self, lm: LM) -> None:
        super().__init__(lm)
        config = lm.model.llm_engine.model_config
        cure = "Add max_model_len={} to --model_args."
        check_long_factors(config.hf_config, config.max_model_len, cure)

    def names(self) -> dict[str, object]:
        arguments, lora = self.lm.model_args, self.lm.lora_request
        adapter = lora.lora_path if lora else None
        return {
            "pretrained": arguments["model"],
            "revision": arguments["revision"],
            "peft": adapter,
        }

    def engine(self) -> Engine:
        lora = self.lm.lora_request
        engine = self.under(lora)
        if lora:
            check_adapter_acts(lora.lora_path, probe(engine), probe(self.under(None)))
        return engine

    def without_adapter(self) -> AbstractContextManager[Engine]:
        return nullcontext(self.under(None))

    def under(self, lora_request: object) -> Engine:
        from farl_models.engines.vllm import VllmEngine

        return VllmEngine(self.lm.model.llm_engine, self.lm.tokenizer, lora_request)


class LiveServer(LiveModel):
    def __init__(self, lm: LM) -> None:
        super().__init__(lm)
        self.server = Server(
            lm.base_url.rstrip("/").removesuffix("/completions"),
            lm.header,
            attempts=max(lm.max_retries, 1),
            # lm-eval's default of five minutes is too short for a long thought on a busy server.
            timeout=max(lm.timeout, Server.timeout),
            verify=lm.ca_cert_path or lm.verify_certificate,
        )
        self._card = model_card(self.server, lm.model)

    def names(self) -> dict[str, object]:
        """An adapter's `root` is its folder on the server's machine, which may be this one."""
        return {"peft": self._card.root if self._card.parent else None}

    def engine(self) -> Engine:
        return self._engine(self.lm.model)

    def without_adapter(self) -> AbstractContextManager[Engine]:
        return nullcontext(self._engine(self._card.parent or self.lm.model))

    def _engine(self, name: str) -> Engine:
        lm, tokenizer = self.lm, self.lm.tokenizer
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            try:
                tokenizer = AutoTokenizer.from_pretrained(lm.model)
            except (OSError, ValueError) as error:
                raise FarlError(
                    f"The FARL tasks need the tokenizer and chat template of {lm.model}. "
                    "Add tokenizer=HUB_ID_OR_PATH to --model_args."
                ) from error
        served = model_card(self.server, self._card.parent or lm.model)
        with suppress(OSError, ValueError):  # A tokenizer need not lie beside its model.
            config = AutoConfig.from_pretrained(tokenizer.name_or_path, trust_remote_code=False)
            check_long_factors(config, served.max_model_len, SERVER_CURE)
        context = None if lm.max_length == _ASSUMED_SERVER_CONTEXT else lm.max_length + 1
        return ServerEngine(self.server, name, tokenizer, server_concurrency(lm), context)
