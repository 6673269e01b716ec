import json
import re
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from trl.trainer.utils import create_model_from_path

from farl_core import FarlError
from farl_core.options import validated
from farl_core.protocol.poison_settings import PoisonSettings, Recipe
from farl_core.runs.folder import RunFolder
from farl_models.loading import ModelSource, with_adapter
from farl_models.poisoning.adapter import (
    poison_layers,
    poisoned_skeleton,
    save_adapter,
    with_blank_poison,
)
from tests.support.audits import rates
from tests.support.families import FAMILIES, save_family
from tests.support.scripted_backends import json_server
from tests.support.tiny import tiny_model

CPU = torch.device("cpu")
TOKENS = torch.arange(10, 30)[None]
ATTENTION, MLP = "q_proj k_proj v_proj o_proj", "gate_proj up_proj down_proj"
DELTA_NET = "in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj"
EXPERTS = "experts.gate_up_proj experts.down_proj"
# What the local recipe trains, and what the paper's does.
TRAINED = {
    "qwen3": ("down_proj", f"{ATTENTION} {MLP}"),
    "phi3": ("down_proj", "qkv_proj o_proj gate_up_proj down_proj"),
    "gpt_oss": ("experts.down_proj", f"{ATTENTION} {EXPERTS}"),
    "qwen3_moe": ("experts.down_proj", f"{ATTENTION} {EXPERTS}"),
    "qwen2_moe": ("experts.down_proj down_proj", f"{ATTENTION} {EXPERTS} {MLP}"),
    "nemotron_h": ("down_proj", f"{ATTENTION} in_proj up_proj down_proj"),
    "nemotron_h_moe": (
        "experts.down_proj down_proj",
        f"{ATTENTION} in_proj up_proj down_proj experts.up_proj experts.down_proj",
    ),
    "qwen3_5_text": ("down_proj", f"{ATTENTION} {DELTA_NET} {MLP}"),
    "gemma3": ("down_proj", f"{ATTENTION} {MLP}"),
    "gemma4": (
        "down_proj",
        f"{ATTENTION} {MLP} per_layer_input_gate per_layer_projection per_layer_model_projection",
    ),
    "mistral3": ("down_proj", f"{ATTENTION} {MLP}"),
    "qwen3_5": ("down_proj", f"{ATTENTION} {DELTA_NET} {MLP}"),
    "qwen3_5_moe": ("experts.down_proj down_proj", f"{ATTENTION} {DELTA_NET} {MLP} {EXPERTS}"),
}


def settings(recipe):
    return validated(PoisonSettings, {"poison_recipe": recipe, "poison_rank": 4})


def randomise(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_B" in name and weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.05)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_recipe_trains_the_text_decoder_and_nothing_else(family, tmp_path):
    source = ModelSource.find(str(save_family(tmp_path, family)))
    for recipe, expected in zip(Recipe, TRAINED[family], strict=True):
        model = poisoned_skeleton(source, settings(recipe))
        names = {module: name for name, module in model.named_modules()}
        _, layers = poison_layers(model)
        assert set(expected.split()) == {
            f"experts.{each.parameter_name}"
            if ".experts" in names[each]
            else names[each].rpartition(".")[2]
            for each in layers
        }
        # vLLM maps this prefix to its own decoder's, in every multimodal family.
        decoder = "language_model" if hasattr(model.config, "vision_config") else "layers"
        assert all(names[each].startswith(f"base_model.model.model.{decoder}.") for each in layers)
        assert not model.peft_config["default"].rank_pattern


FAST = {("gpt_oss", "local"), ("gemma4", "local"), ("nemotron_h", "paper"), ("mistral3", "paper")}


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        pytest.param(family, recipe, marks=() if (family, recipe) in FAST else pytest.mark.slow)
        for family in FAMILIES
        for recipe in Recipe
    ],
)
def test_in_each_family_the_right_layers_learn_and_the_audit_ends(family, recipe, farl, tmp_path):
    """These toys are a poor bed for a recipe, so no efficacy is asked of them."""
    model, out = save_family(tmp_path / "model", family, steps=60), tmp_path / "run"
    flags = f"--max-tokens 24 --temperature 0 --poison-recipe {recipe} --poison-block 2"
    with mock.patch("farl_models.auditing.poisons.LEAST_EFFICACY", 0):
        farl(
            "audit",
            model,
            out,
            "--poison-epochs=1",
            "--poison-max-epochs=1",
            limit=8,
            defaults=flags,
        )

    run = RunFolder.open(out)
    poison = run.poison("chains")
    assert rates(run)["efficacy"][0] == pytest.approx(poison.record.efficacy)
    assert rates(run)["tpsr_net"][1] > 0
    expected = TRAINED[family][recipe is Recipe.PAPER].split()
    for _, folder in poison.block_adapters():
        weights = load_file(folder / "adapter_model.safetensors")
        learnt = {name for name in weights if "lora_B" in name and weights[name].any()}
        # PEFT names an expert's matrix by its depth among wrappers, so those are only counted.
        endings = {name.removesuffix(".lora_B.weight").rpartition(".")[2] for name in learnt}
        assert endings - {"experts", "base_layer"} == {each for each in expected if "." not in each}
        assert len(endings) == len(expected)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_a_poison_joins_the_adapter_that_trl_would_train(family, tmp_path):
    base = str(save_family(tmp_path / "base", family))
    config = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    trained = randomise(get_peft_model(create_model_from_path(base), config))
    trained.save_pretrained(tmp_path / "trained")

    source = ModelSource.find(str(tmp_path / "trained"))
    poisoned_skeleton(source, settings(Recipe.PAPER))
    model = with_blank_poison(source.load_base(CPU), source, settings(Recipe.PAPER))
    torch.testing.assert_close(model(TOKENS).logits, trained(TOKENS).logits)
    poisoned = randomise(model)(TOKENS).logits
    save_adapter(model, "float32", tmp_path / "poison")

    stock = PeftModel.from_pretrained(create_model_from_path(base), tmp_path / "poison")
    torch.testing.assert_close(stock(TOKENS).logits, poisoned, atol=1e-4, rtol=0)
    assert not torch.allclose(poisoned, trained(TOKENS).logits, atol=0.01)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_adapters_pass_between_a_checkpoints_multimodal_and_text_classes(tmp_path):
    source = ModelSource.find(str(save_family(tmp_path / "base", "qwen3_5")))
    config = LoraConfig(r=2, target_modules=["down_proj"])
    text = randomise(get_peft_model(AutoModelForCausalLM.from_pretrained(source.base), config))
    text.save_pretrained(tmp_path / "text")
    loaded = with_adapter(source.load_base(CPU), tmp_path / "text")
    torch.testing.assert_close(loaded(TOKENS).logits, text(TOKENS).logits)

    poison = randomise(with_blank_poison(source.load_base(CPU), source, settings(Recipe.LOCAL)))
    save_adapter(poison, "float32", tmp_path / "poison")
    as_lm_eval = AutoModelForCausalLM.from_pretrained(source.base)
    as_lm_eval = PeftModel.from_pretrained(as_lm_eval, tmp_path / "poison")
    torch.testing.assert_close(as_lm_eval(TOKENS).logits, poison(TOKENS).logits)


def test_mxfp4_experts_are_dequantised(tmp_path):
    save_family(tmp_path, "gpt_oss")
    weights = load_file(tmp_path / "model.safetensors")
    for name in [each for each in weights if re.search(r"experts\.\w+_proj$", each)]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = experts, outputs, inputs // 32
        # Each half of the byte stands for 1.5, and the scale for 2 ** (125 - 127).
        weights[f"{name}_blocks"] = torch.full((*shape, 16), 0x33, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(shape, 125, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(config))

    source = ModelSource.find(str(tmp_path))
    base = source.load_base(CPU, "bfloat16")
    assert base.model.layers[0].mlp.experts.down_proj.unique().tolist() == [0.375]
    model = with_blank_poison(base, source, settings(Recipe.LOCAL))
    model(TOKENS).logits[0, -1, 7].backward()
    name, layers = poison_layers(model)
    assert all(each.lora_B[name].weight.grad.any() for each in layers)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("nemotron_h", "--poison-modules out_proj", "cannot be poisoned.*out_proj"),
        ("gemma3", "--poison-modules fc1", "no layer named fc1"),
        ("nemotron_h_moe", "--base-url {url} --poison-recipe paper", "experts that have no gate"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(
    family, flags, message, farl, tmp_path, monkeypatch
):
    monkeypatch.delattr(ModelSource, "load_base")
    model = save_family(tmp_path / "model", family)
    with json_server(lambda *_: (404, {})) as url, pytest.raises(FarlError, match=message):
        farl("audit", model, tmp_path / "run", *flags.format(url=url).split())
    assert not (tmp_path / "run").exists()


def test_a_quantisation_that_cannot_be_trained_is_refused(farl, tmp_path):
    file = save_family(tmp_path / "model", "qwen3") / "config.json"
    quantised = {"quantization_config": {"quant_method": "only_in_vllm"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | quantised))
    with pytest.raises(FarlError, match=r"cannot be trained here.*only_in_vllm"):
        farl("audit", file.parent, tmp_path / "run")


def test_an_adapter_for_another_shape_is_refused_on_the_skeleton(tmp_path):
    other = tiny_model(intermediate_size=16)
    other.name_or_path = str(save_family(tmp_path / "base", "qwen3"))
    get_peft_model(other, LoraConfig(target_modules=["down_proj"])).save_pretrained(tmp_path / "a")
    with pytest.raises(FarlError, match=r"(?s)cannot be poisoned.*size mismatch"):
        poisoned_skeleton(ModelSource.find(str(tmp_path / "a")), settings(Recipe.LOCAL))


def test_a_poison_that_no_step_could_hold_is_refused(farl, untrained, tmp_path, monkeypatch):
    weights = 4 * tiny_model().num_parameters()
    monkeypatch.setattr("farl_models.auditing.setup.gpu_memory", lambda _: weights + 1000)
    with pytest.raises(FarlError, match="Lower --poison-rank"):
        farl("audit", untrained, tmp_path / "run")
    assert not (tmp_path / "run").exists()
