"""A user's own dataset, rewards and adapter; and the settings that are refused."""

import re
from pathlib import Path

import pytest
from datasets import Dataset
from peft import LoraConfig

from farl_core import FarlError
from farl_trl import FARLTrainer
from tests.support.training import config, logged, make, varied_reward

ROWS = {"prompt": [f"What is {n}+1?" for n in range(6)], "solution": [str(n + 1) for n in range(6)]}


def test_the_documented_script_runs_and_forgets(model, tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs/training.md"
    change = re.search(r"```diff\n(.*?)```", page.read_text(encoding="utf-8"), re.S)[1]
    script = "\n".join(line[1:] for line in change.splitlines() if not line.startswith("-"))
    chats = [[{"role": "user", "content": prompt}] for prompt in ROWS["prompt"]]
    names = {
        "model": str(model),
        "dataset": Dataset.from_dict(ROWS | {"prompt": chats}),
        "my_reward": lambda completions, solution, **_: [0.0] * len(solution),
        "lora": LoraConfig(target_modules="all-linear"),
        "settings": {
            "output_dir": str(tmp_path),
            "prompts_per_step": 6,
            "num_generations": 2,
            "max_completion_length": 4,
            "learning_rate": 1e-2,
        },
    }
    exec(script, names)
    first, *_, last = logged(names["trainer"], "recall_probability")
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
        ({"train_dataset": Dataset.from_dict(ROWS)}, {}, "no 'forget' column"),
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
