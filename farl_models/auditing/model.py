"""The model under test, checked as far as it can be before its weights load."""

from dataclasses import replace

import torch
from peft import PeftModel
from peft.tuners.lora import ParamWrapper

from farl_core.errors import FarlError, option
from farl_core.runs.folder import RunSettings
from farl_models.auditing.options import AuditOptions
from farl_models.devices import default_device, gpu_memory
from farl_models.engines.options import Backend
from farl_models.engines.runner import Runner, settle_backend
from farl_models.loading import ModelSource
from farl_models.poisoning.adapter import poison_layers, poisoned_skeleton


def open_model(options: AuditOptions, stored: RunSettings | None = None) -> Runner:
    """A runner whose backend and dtype are settled, and whose engine has not started.

    A run that is carried on keeps its `stored` dtype, whatever `auto` would choose on this machine.
    """
    engine, device = settle_backend(options.engine), default_device()
    source = ModelSource.find(options.model, options.revision, options.trust_remote_code)
    dtype = stored.numerics["dtype"] if stored and engine.dtype == "auto" else engine.dtype
    runner = Runner(source, replace(engine, dtype=source.resolve_dtype(dtype, device)), device)
    if not options.poisons:
        return runner

    poisoned = poisoned_skeleton(source, options.poison)
    if engine.backend is not Backend.HF:
        _check_vllm_serves(poisoned)
    if (memory := gpu_memory(device)) and not source.stays_quantised():
        _check_fits(poisoned, getattr(torch, runner.options.dtype), memory)
    if engine.backend is Backend.SERVER and not stored:  # A stored run's poisons may be trained.
        runner.check_room_for_a_copy(
            "A server keeps its GPUs' memory. Name another GPU in CUDA_VISIBLE_DEVICES, or stop "
            f"the server and leave out {option('base_url')}, or give {option('poison', False)}."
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


def _check_fits(poisoned: PeftModel, dtype: torch.dtype, memory: int) -> None:
    """Counts only what every step must hold: the weights, the adapter, its gradient and Adam."""
    weights = adapter = 0
    for name, each in poisoned.named_parameters():
        if "lora_" not in name:
            weights += each.numel() * dtype.itemsize
        else:
            adapter += each.numel() * torch.float32.itemsize * (4 if each.requires_grad else 1)
    if weights + adapter > memory:
        lower = f"Lower {option('poison_rank')}, or use" if weights < memory else "Use"
        raise FarlError(
            f"A poison trains on one GPU, which has {memory / 1e9:.1f} GB. The weights take "
            f"{weights / 1e9:.1f} GB and the adapter's training {adapter / 1e9:.1f} GB. "
            f"{lower} a larger GPU, or give {option('poison', False)}."
        )
