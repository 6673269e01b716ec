"""The LoRA adapter that holds a poison, beside any adapter that the model already has."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from farl_core.errors import FarlError
from farl_core.protocol.poison_settings import PoisonSettings, Recipe
from farl_models.loading import (
    ModelSource,
    adapter_rank,
    decoder_name,
    has_text_only_class,
    is_plain_lora,
    with_adapter,
)
from farl_models.poisoning.layers import MLP_OUTPUT, lora_targets

# PEFT saves the adapter of this name at the top of a folder, where engines look for it.
_SAVED = "default"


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
