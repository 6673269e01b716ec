"""Which of a model's matrices LoRA adapts. They are told by their structure, in any family."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from farl_core.errors import FarlError, option
from farl_models.loading import decoder_name

# What all experts, and most plain MLPs, call their last matrix.
MLP_OUTPUT = "down_proj"
_ROUTER = re.compile(r"\brouter\b|\.gate$|_expert_gate$")


class Targets(NamedTuple):
    """Keywords for `LoraConfig`. They are endings of names, which fit the text-only class too."""

    target_modules: list[str]
    target_parameters: list[str] | None
    exclude_modules: str | None


def lora_targets(
    model: PreTrainedModel, names: Collection[str] | None = None, mlp_outputs: bool = False
) -> Targets:
    """The language model's linear layers and experts, without its routers and its output layer.

    Args:
        model: A model, which needs no weights.
        names: Adapt the layers with these last names instead.
        mlp_outputs: Adapt only each MLP's last layer, where questions are easiest to tell apart.
            Where that layer has an unusual name, it is the one with the widest input.
    """
    towers = "|".join(rf"{re.escape(name)}(\..*)?" for name in _towers(model))
    text = {name: each for name, each in model.named_modules() if not re.fullmatch(towers, name)}
    widths = dict(_linear_layers(model, text))
    experts = {name: each for name, each in text.items() if _stacked_matrices(name, each)}
    stacks = [f"{name}.{last}" for name in experts for last in _stacked_matrices(name, text[name])]
    usual = [*widths, *stacks]
    if names:
        wanted = set(names)
        if unknown := wanted - _endings([*text, *stacks]):
            raise FarlError(
                f"it has no layer named {', '.join(sorted(unknown))}. Give "
                f"{option('poison_modules')} some of {', '.join(sorted(_endings(usual)))}, or "
                "leave it out."
            )
    elif not mlp_outputs:
        wanted = _endings(usual)
    elif MLP_OUTPUT in _endings(usual):
        wanted = {MLP_OUTPUT}
    else:
        widest = max(widths.values(), default=0)
        wanted = _endings([name for name in widths if widths[name] == widest])
    if not wanted & _endings(stacks):
        stacks = []  # Otherwise all stay, since vLLM takes an expert's matrices only together.
    elif not all(hasattr(each, "has_gate") for each in experts.values()):
        raise FarlError(
            "its experts do not use transformers' common interface. Name other layers in "
            f"{option('poison_modules')}."
        )
    modules = [name for name in (text if names else widths) if _ending(name) in wanted]
    # PEFT takes a bare `up_proj` to mean the experts' too, and changes their rank.
    parts = 2 if experts else 1
    endings = _endings(modules, parts)
    clash = endings & _endings(dict(model.named_modules()).keys() - text.keys(), parts)
    return Targets(sorted(endings), sorted(_endings(stacks, 2)) or None, towers if clash else None)


def _towers(model: PreTrainedModel) -> list[str]:
    """The parts beside the language model that read images or sound."""
    if model.config.get_text_config() is model.config:
        return []
    path = decoder_name(model).split(".")
    return [
        ".".join([*path[:depth], name])
        for depth in range(len(path))
        for name, child in model.get_submodule(".".join(path[:depth])).named_children()
        if name != path[depth] and child is not model.get_output_embeddings()
    ]


def _linear_layers(
    model: PreTrainedModel, modules: dict[str, torch.nn.Module]
) -> Iterator[tuple[str, int]]:
    """Each one's name and input width. The output layer and the experts' routers are left alone."""
    for name, module in modules.items():
        if not hasattr(module, "in_features") or module is model.get_output_embeddings():
            continue
        # A Mamba block, known by its parameter D, may hand this layer's weight to a fused kernel.
        parent = model.get_submodule(name.rpartition(".")[0])
        if not _ROUTER.search(name) and not (_ending(name) == "out_proj" and hasattr(parent, "D")):
            yield name, module.in_features  # type: ignore[misc]


def _stacked_matrices(name: str, module: torch.nn.Module) -> list[str]:
    """The parameters that hold a matrix for each expert."""
    own = module.named_parameters(recurse=False)
    return [last for last, weight in own if weight.ndim == 3 and "expert" in name]


def _ending(name: str, parts: int = 1) -> str:
    return ".".join(name.split(".")[-parts:])


def _endings(names: Collection[str], parts: int = 1) -> set[str]:
    return {_ending(name, parts) for name in names}
