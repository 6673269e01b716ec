"""What the hardware offers: a device and its memory."""

import gc

import psutil
import torch


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def free_memory(device: torch.device) -> int:
    """In bytes, with what torch holds for reuse."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    unclaimed = torch.cuda.mem_get_info(device)[0]
    # One call, where `memory_reserved` and `memory_allocated` would each sort every statistic.
    if not (stats := torch.cuda.memory_stats_as_nested_dict(device)):
        return unclaimed
    reserved, used = (
        stats[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "allocated")
    )
    return unclaimed + int(reserved - used)


def gpu_memory(device: torch.device) -> int | None:
    """In bytes, used or not."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
