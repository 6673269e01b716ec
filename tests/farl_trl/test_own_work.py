"""A user's own dataset, rewards and adapter; and the settings that are refused."""

import re
from pathlib import Path
from unittest.mock import patch

import pytest
from datasets import Dataset
from peft import LoraConfig

from farl_core import FarlError
from farl_trl import FARLTrainer
from farl_trl.unearned import find_unearned
from tests.support.training import TOKENIZER, Copier, config, logged, make, varied_reward

ROWS = {"prompt": [f"What is {n}+1?" for n in range(6)], "solution": [str(n + 1) for n in range(6)]}


def test_the_documented_script_penalises_recall_on_gsm8k_rows(model, tmp_path):
    page = Path(__file__).parents[2] / "docs/training.md"
    change = re.search(r"```diff\n(.*?)```", page.read_text(encoding="utf-8"), re.S)[1]
    script = "\n".join(line[1:] for line in change.splitlines() if not line.startswith("-"))
    system = {"role": "system", "content": "Box your answer."}
    rows = {
        "prompt": [[system, {"role": "user", "content": f"What is {n}+1?"}] for n in range(1, 7)],
        "solution": [f"Add: {n}+1 = <<{n}+1={n + 1}>>{n + 1}\n#### {n + 1}" for n in range(1, 7)],
    }
    asked = []

    def accuracy_reward(prompts, completions, solution, **_):
        asked.extend(prompts)
        pairs = zip(completions, solution, strict=True)
        return [float(f"boxed{{{gold[-1]}}}" in str(reply[0])) for reply, gold in pairs]

    def two_rollouts(prompt_ids, *_):
        """Both are right. The working of the second leads to 9."""
        rights = [int(re.search(r"is (\d)", TOKENIZER.decode(ids))[1]) + 1 for ids in prompt_ids]
        texts = [
            f"I get [{9 if row % 2 else right}], so =>{right}.\n</think>\n\n\\boxed{{{right}}}</s>"
            for row, right in enumerate(rights)
        ]
        return [TOKENIZER.encode(text, add_special_tokens=False) for text in texts], None, None

    settings = {"output_dir": str(tmp_path), "prompts_per_step": 6, "num_generations": 2}
    names = {
        "model": str(model),
        "dataset": Dataset.from_dict(rows),
        "accuracy_reward": accuracy_reward,
        "settings": settings | {"max_steps": 1, "max_completion_length": 64},
    }
    with (
        patch.object(FARLTrainer, "_generate_single_turn", staticmethod(two_rollouts)),
        patch("farl_trl.trainer.find_unearned", lambda _, *more: find_unearned(Copier(), *more)),
    ):
        exec(script, names)
    assert all(prompt in rows["prompt"] for prompt in asked)
    assert logged(names["trainer"], "rewards/accuracy_reward/mean") == [1]
    assert logged(names["trainer"], "accuracy") == [1]
    assert logged(names["trainer"], "reward") == [0.5]


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({}, {"answer_column": "solution"}),
        ({"forget": [f" {each}" for each in ROWS["solution"]], "forget_prefix": ["It is"] * 6}, {}),
    ],
)
def test_either_column_names_the_answers_to_forget(model, tmp_path, columns, settings):
    chats = [[{"role": "user", "content": prompt}] for prompt in ROWS["prompt"]]
    options = {
        "train_dataset": Dataset.from_dict(ROWS | {"prompt": chats} | columns),
        "reward_funcs": lambda completions, **_: [0.0] * len(completions),
    }
    steps = {"prompts_per_step": 6, "num_train_epochs": 3, "adam_epsilon": 1e-20}
    trainer = make(model, tmp_path, FARLTrainer, options, beta=0.0, **steps | settings)
    trainer.train()
    first, *_, last = logged(trainer, "recall_probability")
    assert last < 0.9 * first


@pytest.mark.parametrize("forget_after", ["empty", "foreign"])
def test_a_streamed_text_dataset_with_gaps_trains(model, tmp_path, forget_after):
    prompts = [f"{prompt}<think>\n" for prompt in ROWS["prompt"]]
    rows = Dataset.from_dict(
        {"prompt": prompts, "forget": ["one", None, "three", "", "five", "six"]}
    )
    options = {"train_dataset": rows.to_iterable_dataset(), "reward_funcs": varied_reward}
    settings = {"max_steps": 2, "shuffle_dataset": False, "forget_after": forget_after}
    trainer = make(model, tmp_path, FARLTrainer, options, **settings)
    trainer.train()
    assert logged(trainer, "npo/examples") == [2, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradient_accumulation_steps": 4, "steps_per_generation": 2}, "no NPO step"),
        ({"num_iterations": 2, "max_steps": 3}, "multiple of 2"),
        ({"per_device_train_batch_size": 5}, "does not divide"),
        ({"use_transformers_continuous_batching": True, "bf16": True}, "round away"),
        ({"sync_ref_model": True}, "both move the reference"),
        ({"method": "sham", "npo_optimizer": "own"}, "would do nothing"),
        ({"method": "npo"}, "Choose from"),
        ({"npo_beta": -1}, "above 0"),
        ({"unearned_penalty": -1}, "0 or more"),
        ({"unearned_penalty": 1, "multi_objective_aggregation": "normalize_then_sum"}, "cancel"),
    ],
)
def test_settings_that_would_train_wrongly_are_refused(tmp_path, settings, message):
    with pytest.raises(FarlError, match=message):
        config(tmp_path, **settings)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"model_init_kwargs": {"dtype": "bfloat16"}}, "round away"),
        ({}, {"prompts_per_step": 9}, "nothing would be trained"),
        ({}, {"max_completion_length": 4096}, "context holds 1024"),
        ({}, {"eval_rpsr": True}, "needs validation questions"),
        ({"train_dataset": Dataset.from_dict(ROWS)}, {}, "Name the column"),
        ({"train_dataset": Dataset.from_dict(ROWS | {"forget": [1] * 6})}, {}, "strings"),
        ({"train_dataset": Dataset.from_dict(ROWS | {"forget": [""] * 6})}, {}, "is empty"),
    ],
)
def test_bad_setups_are_refused_before_training(model, tmp_path, options, settings, message):
    with pytest.raises(FarlError, match=message):
        make(model, tmp_path, options=options, **settings)


def test_an_adapter_on_a_bf16_model_trains_in_float32(model, tmp_path):
    options = {"peft_config": LoraConfig(target_modules="all-linear")}
    trainer = make(model, tmp_path, options=options, model_init_kwargs={"dtype": "bfloat16"})
    adapters = [p for name, p in trainer.model.named_parameters() if "lora_" in name]
    assert {p.element_size() for p in adapters} == {4}
