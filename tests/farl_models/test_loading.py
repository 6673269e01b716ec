import os
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from farl_core import FarlError
from farl_models.loading import ModelSource
from tests.support.families import FAMILIES, family_model
from tests.support.tiny import save_tiny_model

CPU = torch.device("cpu")


def test_no_hub_kernel_is_asked_for_and_other_loaders_are_left_alone(untrained, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", asked := Mock())
    AutoModelForCausalLM.from_pretrained(untrained)
    ModelSource.find(str(untrained)).load_base(CPU)
    AutoModelForCausalLM.from_pretrained(untrained)
    before, ours, after = (call.args[0] for call in asked.call_args_list)
    assert not ours
    assert after == before
    assert "USE_HUB_KERNELS" not in os.environ


def test_a_failure_after_the_model_is_found_does_not_blame_its_path(untrained, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", Mock(side_effect=OSError("No kernel.")))
    with pytest.raises(FarlError, match=r"No kernel\.$"):
        ModelSource.find(str(untrained)).load_base(CPU)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: f"_orig_mod.{name}", "would be random. It has _orig_mod."),
        (lambda name: name.replace("model.norm", "other"), "lacks 1 of .* model.norm.weight"),
    ],
)
def test_a_checkpoint_with_missing_weights_is_refused(tmp_path, rename, message):
    file = save_tiny_model(tmp_path) / "model.safetensors"
    save_file({rename(name): each.clone() for name, each in load_file(file).items()}, file)
    with pytest.raises(FarlError, match=message):
        ModelSource.find(str(tmp_path)).load_base(CPU)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_checkpoint_of_each_family_loads(tmp_path, family):
    saved, tokens = family_model(family), torch.tensor([[5, 9, 40]])
    saved.save_pretrained(tmp_path)
    loaded = ModelSource.find(str(tmp_path)).load_base(CPU)
    torch.testing.assert_close(loaded(tokens).logits, saved(tokens).logits)
