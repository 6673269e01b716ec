"""The model under test, checked as far as it can be before its weights load."""

from dataclasses import replace

from accelerate import Accelerator

from farl_core.errors import FarlError, option
from farl_core.options import part_of
from farl_models.auditing.options import StudyOptions
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.runner import Runner, settle_backend
from farl_models.loading import ModelSource
from farl_models.poisoning.adapter import check_poisonable


def open_model(options: StudyOptions, accelerator: Accelerator, begun_dtype: str | None) -> Runner:
    """A runner whose backend and dtype are settled, and whose engine has not started.

    Work that is carried on keeps its dtype, whatever `auto` would choose on this machine.
    """
    engine = part_of(options, EngineOptions)
    if begun_dtype and engine.dtype == "auto":
        engine = replace(engine, dtype=begun_dtype)
    if accelerator.num_processes > 1:
        if engine.backend is Backend.VLLM:
            raise FarlError(
                f"vLLM cannot start inside accelerate's processes. Use {option('backend', 'hf')}, "
                f"or run without accelerate and give {option('data_parallel_size')}."
            )
        if engine.backend is Backend.AUTO and not engine.base_url:
            engine = replace(engine, backend=Backend.HF)
    engine = settle_backend(engine)
    source = ModelSource.find(options.model, options.revision, options.trust_remote_code)
    engine = replace(engine, dtype=source.resolve_dtype(engine.dtype, accelerator.device))
    check_poisonable(source, options.poison_settings())
    return Runner(source, engine, accelerator.device)
