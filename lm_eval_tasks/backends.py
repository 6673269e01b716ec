"""The engine behind each of lm-eval's backends.

lm-eval's own `generate_until` is not used. It caches without regard to the model, cuts long
prompts from the left, stops at default strings, and drops thoughts and special tokens.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from lm_eval.api.model import LM
from peft import PeftModel
from transformers import AutoConfig, PreTrainedTokenizerBase

from farl_core.errors import FarlError
from farl_core.services.http import Server
from farl_models.engines.hf import TransformersEngine
from farl_models.engines.runner import BaseEngine
from farl_models.engines.server import ServerEngine, card_and_base
from farl_models.engines.stacking import beneath_adapter
from farl_models.loading import ModelSource
from farl_models.long_rope import check_long_factors
from lm_eval_tasks.upstream import server_concurrency


class LiveModel(ABC):
    """The model that lm-eval has loaded."""

    tokenizer: PreTrainedTokenizerBase
    model_args: dict[str, Any]  # What would load it on `hf`. A value is None if unknown.
    has_adapter: bool  # True even if the adapter's folder is unknown.
    audit_options: dict[str, Any]  # The engine's options in `farl audit`.

    @abstractmethod
    def engine(self, beneath: bool) -> AbstractContextManager[BaseEngine]:
        """A request that names no adapter gets the model as loaded, or `beneath` its adapter."""

    def check_same_as(self, source: ModelSource) -> None:
        """A run names the model's files, and its poison trains on them."""
        if source.load_tokenizer().chat_template != self.tokenizer.chat_template:
            raise FarlError(
                f"The loaded chat template is not that of {source.name}. Leave tokenizer= out of "
                "--model_args, or save that tokenizer with the model."
            )


def live_model(lm: LM) -> LiveModel:
    # By name, since importing a backend's class needs that backend installed.
    kinds = {kind.__name__ for kind in type(lm).__mro__}
    if "HFLM" in kinds and lm.backend == "causal":
        return LiveHf(lm)
    if "VLLM" in kinds:
        return LiveVllm(lm)
    if "LocalCompletionsAPI" in kinds and "LocalChatCompletion" not in kinds:
        return LiveServer(lm)
    raise FarlError(
        f"The FARL tasks cannot run on {type(lm).__name__}: they prefill a causal model's thought. "
        "Use --model vllm, hf or local-completions."
    )


class LiveHf(LiveModel):
    def __init__(self, lm: LM) -> None:
        self._lm, self.tokenizer = lm, lm.tokenizer
        pretrained = lm.pretrained if isinstance(lm.pretrained, str) else None
        self.model_args = {"pretrained": pretrained, "revision": pretrained and lm.revision}
        self.model_args |= {"peft": lm.peft, "chat_template_args": lm.chat_template_args}
        self.has_adapter = isinstance(lm.model, PeftModel)
        modules = (type(each).__module__ for each in (*lm.model.modules(), lm.tokenizer))
        self.audit_options = {
            "backend": "hf",
            "dtype": str(lm.model.dtype).removeprefix("torch."),
            "trust_remote_code": any(each.startswith("transformers_modules") for each in modules),
        }

    def engine(self, beneath: bool) -> AbstractContextManager[BaseEngine]:
        lm = self._lm
        # Where the user names neither size, lm-eval has 1 and 64, and the memory decides.
        most = None if lm.max_batch_size == 64 else lm.max_batch_size
        size = most if lm.batch_size in (1, "auto") else lm.batch_size
        model = beneath_adapter(lm.model) if beneath else lm.model
        return closing(TransformersEngine(model, lm.tokenizer, size, lm.max_length))

    def check_same_as(self, source: ModelSource) -> None:
        super().check_same_as(source)
        configs = self._lm.model.config, source.config()
        is_quantised, was_quantised = (hasattr(each, "quantization_config") for each in configs)
        if self._lm.delta or (is_quantised and not was_quantised):
            raise FarlError(
                f"A run names the files of {source.name}, and the model was quantised or changed "
                "as it loaded. Load it as it is, or save it first."
            )


class LiveVllm(LiveModel):
    def __init__(self, lm: LM) -> None:
        if lm.data_parallel_size > 1:
            raise FarlError(
                "With data_parallel_size, lm-eval loads the model anew for every batch of "
                "requests, and these tasks send many. Run `vllm serve --data-parallel-size N` "
                "with --model local-completions, or `farl audit --data-parallel-size N`."
            )
        self._lm, self.tokenizer = lm, lm.tokenizer
        given, config = lm.model_args, lm.model.llm_engine.vllm_config
        self.lora_config = config.lora_config
        adapter = lm.lora_request.lora_path if lm.lora_request else None
        self.model_args = {"pretrained": given["model"], "revision": given["revision"]}
        self.model_args |= {"peft": adapter, "chat_template_args": lm.chat_template_args}
        self.has_adapter = adapter is not None
        self.audit_options = {
            "backend": "vllm",
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "vllm_args": {key: each for key, each in given.items() if each and key != "dtype"},
            "trust_remote_code": bool(given["trust_remote_code"]),
        }

    def engine(self, beneath: bool) -> AbstractContextManager[BaseEngine]:
        from farl_models.engines.vllm import VllmEngine

        engine = VllmEngine(self._lm.model.llm_engine, self.tokenizer)
        if self.has_adapter and not beneath:
            engine.own_adapter = ModelSource.find(self.model_args["peft"]).adapter
        return nullcontext(engine)


class LiveServer(LiveModel):
    def __init__(self, lm: LM) -> None:
        if not isinstance(lm.tokenizer, PreTrainedTokenizerBase):
            raise FarlError(
                f"The FARL tasks need the tokenizer and chat template of {lm.model}. Add "
                "tokenizer_backend=huggingface,tokenizer=HUB_ID_OR_PATH to --model_args."
            )
        self._lm, self.tokenizer = lm, lm.tokenizer
        self._server = Server(
            lm.base_url.rstrip("/").removesuffix("/completions"),
            lm.header,
            attempts=max(lm.max_retries, 1),
            # lm-eval's default of five minutes is too short for a long thought on a busy server.
            timeout=max(lm.timeout, Server.timeout),
            verify=lm.ca_cert_path or lm.verify_certificate,
        )
        card, base = card_and_base(self._server, lm.model)
        # A `root` is a folder on the server's machine, which may be this one.
        files = base.root if base.root and Path(base.root).is_dir() else self.tokenizer.name_or_path
        with suppress(OSError, ValueError):  # A tokenizer need not lie beside its model.
            config = AutoConfig.from_pretrained(files, trust_remote_code=False)
            check_long_factors(config, base.max_model_len)
        self.model_args = {"pretrained": files, "peft": card.root if card.parent else None}
        self.has_adapter = card.parent is not None
        self.audit_options = {"base_url": self._server.address}

    def engine(self, beneath: bool) -> AbstractContextManager[BaseEngine]:
        lm, server, size = self._lm, self._server, server_concurrency(self._lm)
        # Where the user gives no max_length, lm-eval assumes 2,047.
        context = None if lm.max_length == 2047 else lm.max_length + 1
        engine = ServerEngine(server, lm.model, self.tokenizer, size, context, beneath=beneath)
        return closing(engine)
