"""Refusing a run that cannot fit its GPUs, before any weights are loaded."""

import os

import torch

from farl_core.errors import FarlError, option
from farl_trl.config import FARLConfig

_GB = 1e9
_FULL_ADAMW = ("adamw_torch", "adamw_torch_fused")


def launched_with(name: str) -> bool:
    """Whether `accelerate launch` turned this on. It tells its processes in their environment."""
    return os.environ.get(name, "").lower() == "true"


def gpu_bytes(device: torch.device) -> int | None:
    is_gpu = device.type == "cuda"
    return int(torch.cuda.get_device_properties(device).total_memory) if is_gpu else None


def check_fits(args: FARLConfig, parameters: int, trains_all: bool, gpu: int) -> None:
    """The sums are lower bounds, without activations, so no run that would fit is refused."""
    colocated = args.use_vllm and args.vllm_mode == "colocate"
    vllm = args.vllm_gpu_memory_utilization * gpu if colocated else 0
    # These may keep their state in main memory.
    offloads = args.deepspeed_plugin or args.fsdp or launched_with("FSDP_OFFLOAD_PARAMS")
    if trains_all and not offloads:
        share = parameters / (args.world_size if launched_with("ACCELERATE_USE_FSDP") else 1)
        # In float32: the weights, AdamW's two moments, and the reference.
        held = 4 * share * (1 + 2 * (args.optim in _FULL_ADAMW) + bool(args.beta))
        gradients = 4 * share
        least = held + (max(gradients, vllm) if args.vllm_enable_sleep_mode else gradients + vllm)
        if least > gpu:
            raise FarlError(
                f"Training all {parameters / 1e9:.1f} B weights this way needs at least "
                f"{least / _GB:.0f} GB on each GPU, which has {gpu / _GB:.0f}. Split them over "
                "more GPUs with `accelerate launch --config_file accelerate_configs/fsdp2.yaml "
                "--num_processes N` (`farl recipes` writes that file), or train an adapter with "
                f"{option('use_peft')}."
            )
    if colocated and (weights := 2 * parameters / args.vllm_tensor_parallel_size) >= vllm:
        raise FarlError(
            f"vLLM may use {vllm / _GB:.0f} GB of each GPU, and its copy of the weights takes "
            f"{weights / _GB:.0f} before any cache. Raise {option('vllm_gpu_memory_utilization')} "
            f"or {option('vllm_tensor_parallel_size')}, or give {option('use_vllm', False)}."
        )
