"""The LoRA adapter that holds a poison. Its layers are found by their structure, in any family."""

import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from farl_core.errors import FarlError, option
from farl_core.protocol.poison_settings import PoisonSettings, Recipe
from farl_models.loading import (
    ModelSource,
    adapter_rank,
    decoder_name,
    has_text_only_class,
    is_plain_lora,
    with_adapter,
)

# What all experts, and most plain MLPs, call their last matrix.
MLP_OUTPUT = "down_proj"
_ROUTER = re.compile(r"\brouter\b|\.gate$|_expert_gate$")

# PEFT saves the adapter of this name at the top of a folder, where engines look for it.
_SAVED = "default"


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


def poisoned_skeleton(source: ModelSource, settings: PoisonSettings) -> PeftModel:
    """Build the poison without any weights, to refuse now what would fail after the clean pass."""
    if source.adapter and not is_plain_lora(source.adapter):
        raise FarlError(
            f"{source.name} is more than plain LoRA, so it cannot share one adapter with the "
            "poison. Merge it into its base in float32, and name the merged model."
        )
    source.check_trainable()
    skeleton = source.skeleton()
    try:
        # torch warns that the weights of the model's own adapter go nowhere.
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return with_blank_poison(skeleton, source, settings)
    except (FarlError, ValueError, RuntimeError) as error:
        raise FarlError(f"{source.name} cannot be poisoned: {error}") from error


def with_blank_poison(
    base: PreTrainedModel, source: ModelSource, settings: PoisonSettings
) -> PeftModel:
    """The model under test with one more adapter, which alone is trained."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        revision=source.revision,
        **lora_targets(base, settings.module_names, settings.recipe is Recipe.LOCAL)._asdict(),
    )
    if source.adapter is None:
        model = get_peft_model(base, config, _SAVED)
    else:
        model = with_adapter(base, source.adapter, "original")
        # Joining needs both adapters to list their layers, where the user's may give a pattern.
        model.peft_config["original"].target_modules = set(model.base_model.targeted_module_names)
        model.add_adapter("poison", config)
        # Engines apply one adapter to a request, so a third, which is saved, will hold both.
        rank = settings.rank + adapter_rank(source.adapter)
        modules = config.target_modules | model.peft_config["original"].target_modules
        model.add_adapter(_SAVED, replace(config, r=rank, lora_alpha=rank, target_modules=modules))
        model.base_model.set_adapter(["original", "poison"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".poison." in name)
    if trained := settings.module_names or (settings.recipe is Recipe.LOCAL and (MLP_OUTPUT,)):
        for layer in model.modules():
            if isinstance(layer, ParamWrapper) and layer.parameter_name not in trained:
                layer.enable_adapters(False)  # It is saved blank, for vLLM's sake.
    return model.eval()


def poison_layers(model: PeftModel) -> tuple[str, list[LoraLayer]]:
    """The poison's name among the model's adapters, and the layers in which it is trained."""
    name = "poison" if "poison" in model.peft_config else _SAVED
    return name, [each for each in _layers(model, name) if not each.disable_adapters]


def factors(layer: LoraLayer, adapter: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of A and B, as experts x rank x width. A plain layer counts as one expert."""
    if adapter in layer.lora_A:
        a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    else:
        a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    rank = layer.r[adapter]
    return a.data.unflatten(0, (-1, rank)), b.data.unflatten(1, (rank, -1)).permute(2, 1, 0)


def save_adapter(model: PeftModel, dtype: str, folder: Path) -> None:
    """In the model's dtype, to which vLLM would round it anyway."""
    if "original" in model.peft_config:
        _join(model)
    model.save_pretrained(folder, selected_adapters=[_SAVED], save_embedding_layers=False)
    (folder / "README.md").unlink()  # PEFT's blank model card.
    file = folder / SAFETENSORS_WEIGHTS_NAME
    weights = {name: each.to(getattr(torch, dtype)) for name, each in load_file(file).items()}
    if has_text_only_class(base := model.get_base_model()):
        # vLLM loads such a checkpoint whole, and lm-eval's `hf` backend only its text decoder.
        # Each skips the weights that are named for the other.
        decoder = decoder_name(base)
        weights |= {name.replace(decoder, "model", 1): w.clone() for name, w in weights.items()}
    save_file(weights, file, metadata={"format": "pt"})


def _join(model: PeftModel) -> None:
    """Make the saved adapter act as both others do. PEFT's own way refuses experts."""
    for layer in _layers(model, _SAVED):
        a, b = (each.zero_() for each in factors(layer, _SAVED))
        start = 0
        for name in filter(layer.r.get, ("poison", "original")):
            ranks = slice(start, start := start + layer.r[name])
            a[:, ranks], b[:, ranks] = factors(layer, name)
            a[:, ranks] *= layer.scaling[name]


def _layers(model: PeftModel, adapter: str) -> Iterator[LoraLayer]:
    return (each for each in model.modules() if isinstance(each, LoraLayer) and adapter in each.r)
