"""The model under test, checked as far as it can be before its weights load."""

from dataclasses import replace

import torch
from accelerate import Accelerator
from peft import PeftModel
from peft.tuners.lora import ParamWrapper

from farl_core.errors import FarlError, option
from farl_core.options import part_of
from farl_core.protocol.poison_settings import Recipe
from farl_models.auditing.options import StudyOptions
from farl_models.devices import gpu_memory
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.runner import Runner, settle_backend
from farl_models.loading import ModelSource
from farl_models.poisoning.adapter import poison_layers, poisoned_skeleton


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
    settings = options.poison_settings()
    poisoned = poisoned_skeleton(source, settings)
    if engine.backend is not Backend.HF:
        _check_vllm_serves(poisoned)
    if (memory := gpu_memory(accelerator.device)) and not source.stays_quantised():
        _check_fits(poisoned, settings.recipe, getattr(torch, engine.dtype), memory)
    runner = Runner(source, engine, accelerator.device)
    if engine.backend is Backend.SERVER and not begun_dtype:  # Its poisons may be trained already.
        runner.check_room_for_a_copy(
            "A server keeps its GPUs' memory. Name another GPU in CUDA_VISIBLE_DEVICES, or stop "
            f"the server and leave out {option('base_url')}."
        )
    return runner


def _check_vllm_serves(poisoned: PeftModel) -> None:
    """vLLM splits an expert's first matrix into a gate's half and another, gate or none."""
    _, layers = poison_layers(poisoned)
    if any(isinstance(each, ParamWrapper) and each.parameter_name == "up_proj" for each in layers):
        raise FarlError(
            "vLLM cannot serve a poison in the up_proj of experts that have no gate. Use "
            f"{option('backend', 'hf')}, or {option('poison_modules', 'down_proj')}."
        )


def _check_fits(poisoned: PeftModel, recipe: Recipe, dtype: torch.dtype, memory: int) -> None:
    """Counts only what every step must hold: the weights, the adapter, its gradient and Adam."""
    weights = adapter = 0
    for name, each in poisoned.named_parameters():
        if "lora_" not in name:
            weights += each.numel() * dtype.itemsize
        else:
            is_trained = each.requires_grad and (recipe is Recipe.PAPER or "lora_B" in name)
            adapter += each.numel() * torch.float32.itemsize * (4 if is_trained else 1)
    if weights + adapter > memory:
        lower = f"Lower {option('poison_rank')}, or use" if weights < memory else "Use"
        raise FarlError(
            f"A poison trains on one GPU, which has {memory / 1e9:.1f} GB. The weights take "
            f"{weights / 1e9:.1f} GB and the adapter's training {adapter / 1e9:.1f} GB. "
            f"{lower} a larger GPU. lm-eval's farl_rpsr tasks need no poison."
        )
