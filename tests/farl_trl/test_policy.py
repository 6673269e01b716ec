"""Rollouts, the policy and its reference are one model, whatever its makers shipped with it."""

import pytest
import torch
from peft import LoraConfig
from transformers import GenerationConfig

from farl_trl import FARLTrainer
from tests.support.tiny import save_tiny_model
from tests.support.training import assert_same, logged, long_rope, make, varied_reward, weights


def trained(model, lora=False, **settings):
    adapter = LoraConfig(target_modules="all-linear") if lora else None
    options = {"reward_funcs": varied_reward, "peft_config": adapter}
    trainer = make(model, model / "out", FARLTrainer, options, max_steps=1, **settings)
    trainer.train()
    return trainer


@pytest.mark.parametrize("lora", [False, True])
def test_a_models_own_sampling_settings_stay_out_of_rollouts_and_are_saved(tmp_path, lora):
    plain, own = save_tiny_model(tmp_path / "plain"), save_tiny_model(tmp_path / "own")
    shipped = {"min_p": 0.9, "typical_p": 0.2, "suppress_tokens": list(range(9, 200))}
    GenerationConfig(do_sample=True, eos_token_id=1, **shipped).save_pretrained(own)
    trainer = trained(own, lora)
    assert_same(weights(trainer.model), weights(trained(plain, lora).model))
    assert trainer.model.generation_config.min_p == 0.9


def test_rollouts_and_npo_stay_off_cudnn_which_builds_a_graph_for_each_shape(model, tmp_path):
    trainer = make(model, tmp_path, FARLTrainer, {"reward_funcs": varied_reward}, max_steps=1)
    passes = set()

    def note(_, args, kwargs):
        passes.add(("labels" in kwargs, torch.backends.cuda.cudnn_sdp_enabled()))

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    # GRPO's own passes have labels, and TRL pads them to a few shapes.
    assert passes == {(False, False), (True, True)}


def test_policy_and_reference_use_the_long_rotary_factors(tmp_path):
    switching, always_long = (
        trained(save_tiny_model(tmp_path / str(short), **long_rope(900, short)))
        for short in (1.0, 6.0)
    )
    assert_same(weights(switching.model), weights(always_long.model))
    assert logged(switching, "kl") == [0]
