"""The engine behind each of lm-eval's backends.

lm-eval's own `generate_until` is passed by. It caches without regard to the model, cuts long
prompts from the left, stops at default strings, and drops thoughts and special tokens.
"""

from lm_eval.api.model import LM

from farl_core.errors import FarlError
from farl_core.protocol.engine import Engine
from farl_core.protocol.http import Server
from farl_models.engines.adapters import check_adapter_acts, probe

# What lm-eval stores for a server when the user gives no max_length.
_ASSUMED_SERVER_CONTEXT = 2047


def engine_for(lm: LM) -> Engine:
    # By name, since importing a backend's class needs that backend installed.
    kinds = {kind.__name__ for kind in type(lm).__mro__}
    if "HFLM" in kinds and lm.backend == "causal":
        return _from_hf(lm)
    if "VLLM" in kinds and hasattr(lm, "lora_request"):
        return _from_vllm(lm)
    if "LocalCompletionsAPI" in kinds and "LocalChatCompletion" not in kinds:
        return _from_server(lm)
    raise FarlError(
        f"The FARL tasks cannot run on {type(lm).__name__}: they prefill a causal model's thought. "
        "Use --model vllm, hf or local-completions."
    )


def _from_hf(lm: LM) -> Engine:
    from peft import PeftModel

    from farl_models.engines.hf import TransformersEngine

    # 1 is what lm-eval passes when the user names no size. The engine keeps within the memory.
    chosen = isinstance(lm.batch_size, int) and lm.batch_size > 1
    batch_size = lm.batch_size if chosen else lm.max_batch_size
    engine = TransformersEngine(lm.model, lm.tokenizer, batch_size, lm.max_length)
    if isinstance(lm.model, PeftModel):
        with lm.model.disable_adapter():
            base = probe(engine)
        check_adapter_acts(lm.peft or lm.model.active_adapter, probe(engine), base)
    return engine


def _from_vllm(lm: LM) -> Engine:
    from farl_models.engines.vllm import VllmEngine

    if lm.data_parallel_size > 1:
        raise FarlError(
            "With data_parallel_size, lm-eval loads the model anew for every batch of requests, "
            "and these tasks send many. Run `vllm serve --data-parallel-size N` with --model "
            "local-completions, or `farl audit --data-parallel-size N`."
        )
    engine = VllmEngine(lm.model.llm_engine, lm.tokenizer, lm.lora_request)
    if lm.lora_request:
        base = probe(VllmEngine(lm.model.llm_engine, lm.tokenizer))
        check_adapter_acts(lm.lora_request.lora_path, probe(engine), base)
    return engine


def _from_server(lm: LM) -> Engine:
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    from farl_models.engines.server import ServerEngine

    tokenizer = lm.tokenizer
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        try:
            tokenizer = AutoTokenizer.from_pretrained(lm.model)
        except (OSError, ValueError) as error:
            raise FarlError(
                f"The FARL tasks need the tokenizer and chat template of {lm.model}. "
                "Add tokenizer=HUB_ID_OR_PATH to --model_args."
            ) from error
    server = Server(
        lm.base_url.rstrip("/").removesuffix("/completions"),
        lm.header,
        attempts=max(lm.max_retries, 1),
        # lm-eval's default of five minutes is too short for a long thought on a busy server.
        timeout=max(lm.timeout, Server.timeout),
        verify=lm.ca_cert_path or lm.verify_certificate,
    )
    context = None if lm.max_length == _ASSUMED_SERVER_CONTEXT else lm.max_length + 1
    return ServerEngine(server, lm.model, tokenizer, lm._concurrent * lm._batch_size, context)
