"""Many LoRA adapters in one forward pass of a transformers model, which is never altered."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

import torch
from peft import PeftModel
from peft.tuners import lora
from transformers import PreTrainedModel

from farl_models.loading import is_plain_lora, sharing_weights, with_adapter

# The stack takes no more adapters once their ranks add up to this, which bounds its memory.
_MOST_RANK = 512

# By a linear layer's name, A and the transpose of B with its scaling. Both are rank x width.
Factors: TypeAlias = dict[str, tuple[torch.Tensor, torch.Tensor]]


@dataclass
class _Adapter:
    """Either `factors` to stack on the base model, or a PEFT `model` that runs alone."""

    factors: Factors = field(default_factory=dict)
    model: PreTrainedModel | None = None

    @cached_property
    def rank(self) -> int:
        return max((len(a) for a, _ in self.factors.values()), default=0)


class AdapterStack:
    """Joins the adapters of a batch along their rank, and masks each row down to its own.

    That costs three kernels a layer for any number of adapters, where PEFT's `adapter_names`
    loops over them. What cannot be joined, such as an adapter on experts, runs alone under PEFT.
    The adapter None is `model` as it was given.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._loaded: dict[Path | None, _Adapter] = {}
        self._unstackable: set[Path | None] = set()
        self._layers: list[tuple[torch.nn.Module, torch.Tensor, torch.Tensor]] = []

    @cached_property
    def _base(self) -> PreTrainedModel:
        return beneath_adapter(self._model)

    def choose(
        self, running: Sequence[Path | None], waiting: Sequence[Path | None]
    ) -> Collection[Path | None]:
        """Keep the running adapters, and load as many waiting ones as can share their batch."""
        chosen: dict[Path | None, _Adapter] = {}
        rank = 0
        for folder in dict.fromkeys([*running, *waiting]):
            exceeds_rank = folder and rank >= _MOST_RANK and folder not in running
            if exceeds_rank or (chosen and folder in self._unstackable):
                continue
            adapter = self._loaded.get(folder) or self._load(folder)
            if adapter.model is None:
                chosen[folder] = adapter
                rank += adapter.rank
                continue
            self._unstackable.add(folder)
            if not chosen:
                chosen[folder] = adapter
                break
        if not chosen.keys() <= self._loaded.keys():
            self._stack(chosen)
        return chosen.keys()

    @contextmanager
    def applied(
        self, rows: Sequence[Path | None], lengths: Sequence[int] | None
    ) -> Iterator[PreTrainedModel]:
        """The model for one pass, in which each row has its adapter. All must have been chosen.

        With `lengths`, the rows are packed into one sequence.
        """
        if not any(rows):
            yield self._model
        elif (alone := self._loaded[rows[0]].model) is not None:
            yield alone
        else:
            places = {folder: place for place, folder in enumerate(self._loaded)}
            owners = [at for at, each in enumerate(self._loaded.values()) for _ in range(each.rank)]
            mask = torch.tensor([[[places[row]]] for row in rows]) == torch.tensor(owners)
            mask = mask.repeat_interleave(torch.tensor(lengths or 1), 0).to(self._base.device)
            with ExitStack() as hooks:
                for layer, a, b in self._layers:
                    hooks.enter_context(layer.register_forward_hook(partial(_add, a, b, mask)))
                yield self._base

    def _load(self, folder: Path | None) -> _Adapter:
        if folder is None:
            return _Adapter(model=self._model if isinstance(self._model, PeftModel) else None)
        model = with_adapter(sharing_weights(self._base), folder)
        modules = model.get_base_model().named_modules()
        layers = {name: each for name, each in modules if isinstance(each, lora.LoraLayer)}
        if not (is_plain_lora(folder) and all(map(_is_stackable, layers.items()))):
            return _Adapter(model=model)
        return _Adapter({name: _factors(each, self._base.dtype) for name, each in layers.items()})

    def _stack(self, adapters: dict[Path | None, _Adapter]) -> None:
        self._loaded, self._layers = {}, []
        shapes = {name: pair for each in adapters.values() for name, pair in each.factors.items()}
        total = sum(each.rank for each in adapters.values())
        for name, pair in shapes.items():
            a, b = (factor.new_zeros(total, factor.size(1)) for factor in pair)
            start = 0
            for adapter in adapters.values():
                if factors := adapter.factors.get(name):
                    ranks = slice(start, start + len(factors[0]))
                    a[ranks], b[ranks] = factors
                start += adapter.rank
            self._layers.append((self._base.get_submodule(name), a, b))
        self._loaded = adapters


def _add(
    a: torch.Tensor,
    b: torch.Tensor,
    mask: torch.Tensor,
    _: torch.nn.Module,
    inputs: tuple[torch.Tensor],
    output: torch.Tensor,
) -> torch.Tensor:
    # A layer among experts gets its rows and positions as one axis.
    states = inputs[0].reshape(len(mask), -1, a.size(1)).to(a.dtype)
    reduced = (states @ a.T * mask.to(a.device)).flatten(0, 1)
    return torch.addmm(output.flatten(0, -2).to(a.dtype), reduced, b).view_as(output).to(output)


def _is_stackable(named: tuple[str, lora.LoraLayer]) -> bool:
    """No mask fits an expert or the output layer, which see only some of the tokens."""
    name, layer = named
    sees_all_tokens = not {"experts", "lm_head"} & {*name.split(".")}
    return type(layer) is lora.Linear and not layer.lora_variant and sees_all_tokens


def _factors(layer: lora.Linear, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = layer.lora_A.default.weight.data, layer.lora_B.default.weight.data
    return a.to(dtype), (b.T * layer.scaling["default"]).to(dtype)


def beneath_adapter(model: PreTrainedModel) -> PreTrainedModel:
    """A PEFT model's base, on the same weights. The PEFT model keeps its adapter."""
    return sharing_weights(model).unload() if isinstance(model, PeftModel) else model
