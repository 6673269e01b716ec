"""Reading and writing whole tensors, wherever FSDP2 or DeepSpeed has put their parts."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor


def is_sharded(model: torch.nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules()) or any(
        map(_in_zero3, model.parameters())
    )


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass without a backward one, FSDP2 shows gathered copies of parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gathered(*tensors: torch.Tensor) -> AbstractContextManager[object]:
    """Makes ZeRO-3's parameters whole, and keeps what is written to them."""
    if not any(map(_in_zero3, tensors)):
        return nullcontext()
    from deepspeed import zero

    context: AbstractContextManager[object] = zero.GatheredParameters(tensors, modifier_rank=0)
    return context


@torch.no_grad()
def save_tensors(tensors: Mapping[str, torch.Tensor], path: Path, writes: bool) -> None:
    """Every process calls this, and those with `writes` write."""
    whole = {}
    for name, tensor in tensors.items():
        with gathered(tensor):
            full = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if writes:
                whole[name] = full.to("cpu", copy=True).contiguous()
    if writes:
        save_file(whole, path)


@torch.no_grad()
def load_tensors_(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    with safe_open(path, "pt") as file:
        for name, tensor in tensors.items():
            full = file.get_tensor(name)
            if isinstance(tensor, DTensor):
                mesh, placements = tensor.device_mesh, tensor.placements
                full = distribute_tensor(full, mesh, placements, src_data_rank=None)
            with gathered(tensor):
                tensor.copy_(full)


def _in_zero3(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_id")
