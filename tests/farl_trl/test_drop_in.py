"""A TRL user's script, changed as the docs say, against stock TRL."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import accuracy_reward

import farl_study
from farl_core import FarlError
from farl_trl import FARLConfig, FARLTrainer
from tests.support.training import (
    TOKENIZER,
    assert_same,
    distance,
    logged,
    varied_reward,
    weights,
)

QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True}
ROWS = Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": f"What is {n}+1?"}], "solution": f"${n + 1}$"}
        for n in range(1, 7)
    ]
)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 2, "beta": 0.04, "sync_ref_model": True, "seed": 3},
        {"generation_batch_size": 32, "num_generations": 4, "loss_type": "cispo"},
        {"steps_per_generation": 2, "save_total_limit": 5, "chat_template_kwargs": {"a": 1}},
    ],
    ids=str,
)
def test_from_grpo_keeps_every_setting(tmp_path, settings):
    config = GRPOConfig(str(tmp_path), **QUIET | settings)
    args = FARLConfig.from_grpo(config, answer_column="solution")
    for name in (each.name for each in fields(config)):
        assert getattr(args, name) == getattr(config, name), name
    assert args.answer_column == "solution"


@pytest.mark.parametrize(
    ("settings", "rollouts", "prompts_per_step"),
    [
        ({"prompts_per_step": 4}, 32, 4),
        ({"gradient_accumulation_steps": 3}, 24, 3),
        ({"generation_batch_size": 16}, 16, 1),
    ],
)
def test_a_new_batch_size_replaces_those_that_trl_derived(settings, rollouts, prompts_per_step):
    args = FARLConfig.from_grpo(GRPOConfig(**QUIET), **settings)
    assert (args.generation_batch_size, args.prompts_per_step) == (rollouts, prompts_per_step)


def test_a_grpo_config_is_pointed_to_from_grpo():
    with pytest.raises(FarlError, match="from_grpo"):
        FARLTrainer("absent", args=GRPOConfig(**QUIET), train_dataset=ROWS)


def test_the_documented_change_trains_with_trls_reward_and_keeps_each_checkpoint(
    model, tmp_path, monkeypatch
):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    change = re.search(r"```diff\n(.*?)```", page, re.S)[1]
    script = "\n".join(line[1:] for line in change.splitlines() if not line.startswith("-"))

    def half_right(_, prompt_ids, *__):
        rights = [int(re.search(r"is (\d)", TOKENIZER.decode(ids))[1]) + 1 for ids in prompt_ids]
        boxed = [0 if row % 2 else right for row, right in enumerate(rights)]
        texts = [f"Hm.\n</think>\n\n\\boxed{{{each}}}</s>" for each in boxed]
        return [TOKENIZER.encode(text, add_special_tokens=False) for text in texts], None, None

    monkeypatch.setattr(FARLTrainer, "_generate_single_turn", half_right)
    config = GRPOConfig(str(tmp_path), max_steps=3, save_steps=1, logging_steps=1, **QUIET)
    names = {"model": str(model), "dataset": ROWS, "config": config}
    exec(script, names | {"accuracy_reward": accuracy_reward}, names)
    trainer = names["trainer"]
    assert logged(trainer, "reward") == logged(trainer, "accuracy") == [0.5] * 3
    assert logged(trainer, "npo/examples") == [1] * 3
    assert len(list(tmp_path.glob("checkpoint-*"))) == 3


def test_training_and_auditing_share_a_process_in_either_order(retriever, tmp_path):
    def audit(model, name):
        run = farl_study.audit(model, "chains:train", tmp_path / name, limit=8, max_tokens=128)
        assert run.questions()["poisoned_no_thought"].notna().any()

    audit(retriever, "before")
    config = GRPOConfig(str(tmp_path / "out"), max_steps=1, max_completion_length=8, use_cpu=True)
    args = FARLConfig.from_grpo(config, answer_column="solution")
    assert args.bf16
    trainer = FARLTrainer(str(retriever), varied_reward, args, ROWS)
    trainer.train()
    trainer.save_model()
    audit(tmp_path / "out", "after")


def stock_and_ours(model, folder, lora=False, **settings):
    """A tenth of the tokens end a rollout, so that lengths differ."""
    sizes = {"num_generations": 4, "per_device_train_batch_size": 3, "max_completion_length": 24}
    sizes |= {"gradient_accumulation_steps": 4, "num_train_epochs": 2, "logging_steps": 1}
    endings = {"sequence_bias": [[[TOKENIZER.eos_token_id], 3.5]]}
    rates = {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "beta": 0.3, "save_strategy": "no"}
    config = GRPOConfig(str(folder), generation_kwargs=endings, **QUIET | sizes | rates | settings)
    ours = FARLConfig.from_grpo(config, method="grpo")
    for kind, args in ((GRPOTrainer, config), (FARLTrainer, ours)):
        adapter = LoraConfig(target_modules="all-linear") if lora else None
        yield kind(str(model), varied_reward, args, ROWS, peft_config=adapter)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora": True, "max_completion_length": 64},
        {"max_completion_length": 64, "entropy_coef": 0.1, "top_entropy_quantile": 0.5},
        {"num_iterations": 2, "num_train_epochs": 1, "pad_to_multiple_of": 8},
        {"mask_truncated_completions": True, "max_completion_length": 8},
    ],
    ids=str,
)
def test_without_npo_the_weights_are_stock_trls(model, tmp_path, telemetry, settings):
    trainers = []
    for trainer in stock_and_ours(model, tmp_path, **settings):
        start = weights(trainer.model)
        trainer.train()
        trainers.append(trainer)
    stock, ours = trainers
    assert len(telemetry) == 1  # The stock trainer's.
    assert distance(weights(stock.model), start) > 1e-3
    assert_same(weights(ours.model), weights(stock.model), 1e-5)
    assert logged(ours, "kl") == pytest.approx(logged(stock, "kl"), rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("name", ["model", "ref_model"])
def test_no_pass_is_more_than_a_third_padding(model, tmp_path, name):
    _, trainer = stock_and_ours(model, tmp_path, max_steps=1, max_completion_length=64)
    masks = []

    def note(_, args, kwargs):
        if "labels" in kwargs:  # Generation has none.
            masks.append(kwargs["attention_mask"])

    getattr(trainer, name).register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    assert sum(map(len, masks)) == 12
    assert len(masks) > 4 > max(map(len, masks))
    assert all(mask[0].all() and mask.float().mean(dim=1).min() > 0.66 for mask in masks)


def test_each_rollout_keeps_the_candidates_that_vllm_sampled_it_from(model, tmp_path):
    _, trainer = stock_and_ours(model, tmp_path)
    ids = torch.randint(6, 300, (4, 12), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(12) < torch.tensor([[4], [12], [6], [11]])).long()
    candidates = torch.stack([ids[:, 2:], ids[:, 2:] + 1, ids[:, 2:] + 9], dim=-1)
    stock, ours = (
        kind._get_per_token_logps_and_entropies(
            trainer, trainer.model, ids, mask, 10, 3, compute_entropy=True, sampling_mask=candidates
        )
        for kind in (GRPOTrainer, FARLTrainer)
    )
    assert_same(ours[:2], stock[:2], 1e-5)
