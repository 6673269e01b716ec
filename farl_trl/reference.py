"""The reference policy: a second model, or with PEFT a frozen copy of the adapter."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor
from trl import GRPOTrainer
from trl.trainer.utils import use_adapter

from farl_core.errors import FarlError
from farl_trl.sharding import gathered, reshard
from farl_trl.upstream import CHECKPOINTING_PREFIX, targets_unconverted

# TRL takes its KL penalty from the adapter of this name, where there is one.
ADAPTER = "ref"
_FILE = "reference.safetensors"


class Reference:
    """The one reference of both the KL penalty and NPO."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        if isinstance(trainer.model, PeftModel):
            _add_frozen_adapter(trainer.model)

    @contextmanager
    def model(self) -> Iterator[torch.nn.Module]:
        if self._trainer.ref_model is not None:
            yield self._trainer.ref_model
        else:
            with use_adapter(self._unwrapped(self._trainer.model), ADAPTER):
                yield self._trainer.model

    @torch.no_grad()
    def reset(self) -> None:
        """Copy the policy into the reference."""
        for policy, reference in self._pairs().values():
            with gathered(policy, reference):
                reference.copy_(policy)

    @torch.no_grad()
    def save(self, checkpoint: Path) -> None:
        """Every process calls this, since each may hold a shard."""
        whole = {}
        for name, (_, weight) in self._pairs().items():
            with gathered(weight):
                full = weight.full_tensor() if isinstance(weight, DTensor) else weight
                if self._trainer.args.should_save:
                    whole[name] = full.to("cpu", copy=True).contiguous()
        if whole:
            save_file(whole, checkpoint / _FILE)

    @torch.no_grad()
    def load(self, checkpoint: Path) -> None:
        with safe_open(checkpoint / _FILE, "pt") as file:
            for name, (_, weight) in self._pairs().items():
                full = file.get_tensor(name)
                if isinstance(weight, DTensor):
                    mesh, placements = weight.device_mesh, weight.placements
                    full = distribute_tensor(full, mesh, placements, src_data_rank=None)
                with gathered(weight):
                    weight.copy_(full)

    def _pairs(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Each of the policy's parameters with the reference's, by the policy's name."""
        policy = self._parameters(self._trainer.model)
        if self._trainer.ref_model is None:
            names = {name: twin for name in policy if (twin := _twin(name)) != name}
            return {name: (policy[name], policy[twin]) for name, twin in names.items()}
        reference = self._parameters(self._trainer.ref_model)
        return {name: (parameter, reference[name]) for name, parameter in policy.items()}

    def _parameters(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        model = self._unwrapped(model)
        reshard(model)
        # FSDP's activation checkpointing wraps the policy's layers and not the reference's.
        named = model.named_parameters()
        return {name.replace(CHECKPOINTING_PREFIX, ""): parameter for name, parameter in named}

    def _unwrapped(self, model: torch.nn.Module) -> PeftModel:
        return self._trainer.accelerator.unwrap_model(model, keep_torch_compile=False)


def _twin(name: str) -> str:
    """The name of a parameter's copy in the reference adapter."""
    return ".".join(ADAPTER if part == "default" else part for part in name.split("."))


def _add_frozen_adapter(model: PeftModel) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and _twin(name) == name:
            raise FarlError(
                f"{name} is trained outside the adapter named 'default', so the reference would "
                "move with the policy. Use bias='none', and modules_to_save for whole modules."
            )
    if ADAPTER not in model.peft_config:
        config = copy.copy(model.peft_config["default"])
        if isinstance(config, LoraConfig):
            # PiSSA and its kin would rewrite the base weights again. `reset` fills this adapter.
            config.init_lora_weights = True
            config.lora_dropout = 0.0  # Noise in the reference would pass for a gap from it.
        with torch.random.fork_rng(devices=[]), targets_unconverted():
            model.add_adapter(ADAPTER, config)
    model.set_adapter("default")


def upcast_adapters(model: PeftModel) -> None:
    """TRL may leave an adapter in 16 bits. Updates need 32, and the reference must equal it."""
    for name, parameter in model.named_parameters():
        if {"default", ADAPTER} & set(name.split(".")) and not hasattr(parameter, "ds_id"):
            parameter.data = parameter.data.float()
