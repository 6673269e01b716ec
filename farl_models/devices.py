"""What the hardware offers: a device, its free memory, and its fast number type."""

import gc

import psutil
import torch


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def free_memory(device: torch.device) -> int:
    """In bytes, with what torch holds for reuse."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def cpu_has_bfloat16() -> bool:
    """Without these instructions, torch imitates the type several times slower than float32."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
