"""The LoRA adapter that holds a poison, beside any adapter that the model already has."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear
from transformers import PreTrainedModel

from farl_core.errors import FarlError, option
from farl_core.protocol.poison_settings import PoisonSettings, Recipe
from farl_models.loading import ModelSource, read_adapter_config, with_adapter

# PEFT saves the adapter of this name at the top of a folder, where engines look for it.
_SAVED = "default"


def check_poisonable(source: ModelSource, settings: PoisonSettings) -> None:
    """Refuse now what would fail after the clean pass."""
    if source.adapter:
        config = read_adapter_config(source.adapter)
        extras = ("use_dora", "modules_to_save", "trainable_token_indices", "target_parameters")
        plain = config["peft_type"] == "LORA" and config.get("bias", "none") == "none"
        if not plain or any(map(config.get, (*extras, "lora_bias"))):
            raise FarlError(
                f"{source.name} is more than plain LoRA, so it cannot share one adapter with the "
                "poison. Merge it into its base in float32, and name the merged model."
            )
    layers = {name.rpartition(".")[2] for name, _ in source.skeleton().named_modules()}
    if unknown := set(settings.modules) - layers:
        known = sorted(name for name in layers if "proj" in name)
        raise FarlError(
            f"{source.name} has no layer named {', '.join(sorted(unknown))}. Give "
            f"{option('poison_modules')} some of {', '.join(known)}, or leave it out."
        )


def with_blank_poison(
    base: PreTrainedModel, source: ModelSource, settings: PoisonSettings
) -> PeftModel:
    """The model under test with one more adapter, which alone is trained."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=list(settings.modules) or _usual_layers(base, settings.recipe),
        revision=source.revision,
    )
    if source.adapter is None:
        return get_peft_model(base, config, _SAVED).eval()
    model = with_adapter(base, source.adapter, "original")
    # Concatenation needs both adapters to list their layers, where the user's may give a pattern.
    model.peft_config["original"].target_modules = set(model.base_model.targeted_module_names)
    model.add_adapter("poison", config)
    model.base_model.set_adapter(["original", "poison"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".poison." in name)
    return model.eval()


def poison_layers(model: PeftModel) -> tuple[str, list[Linear]]:
    """The poison's name among the model's adapters, and the layers that it adapts."""
    name = "poison" if "poison" in model.peft_config else _SAVED
    return name, [each for each in model.modules() if isinstance(each, Linear) and name in each.r]


def _usual_layers(model: PreTrainedModel, recipe: Recipe) -> list[str]:
    """The paper adapts all linear layers. The local recipe takes those with the widest input,
    the MLPs' last, where questions are easiest to tell apart.
    """
    head = model.get_output_embeddings()
    widths = {
        name.rpartition(".")[2]: module.in_features
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not head
    }
    least = max(widths.values()) if recipe is Recipe.LOCAL else 0
    return sorted(name for name, width in widths.items() if width >= least)


def save_adapter(model: PeftModel, source: ModelSource, folder: Path) -> None:
    if source.adapter:
        model.add_weighted_adapter(["poison", "original"], [1, 1], _SAVED, combination_type="cat")
    model.save_pretrained(folder, selected_adapters=[_SAVED], save_embedding_layers=False)
