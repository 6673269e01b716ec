"""Reaching whole parameters, wherever FSDP2 or DeepSpeed has put their shards."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer


def shards_model(trainer: Trainer) -> bool:
    # transformers can also shard a model as it loads it, without the trainer's knowledge.
    is_sharded = any(isinstance(module, FSDPModule) for module in trainer.model.modules())
    return bool(is_sharded or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass without a backward one, FSDP2 shows gathered copies of parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gathered(*tensors: torch.Tensor) -> AbstractContextManager[object]:
    """Makes ZeRO-3's parameters whole, and keeps what is written to them."""
    if not any(hasattr(tensor, "ds_id") for tensor in tensors):
        return nullcontext()
    from deepspeed import zero

    context: AbstractContextManager[object] = zero.GatheredParameters(tensors, modifier_rank=0)
    return context
