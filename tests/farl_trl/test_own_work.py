"""A user's own dataset, rewards and adapter; and the settings that are refused."""

import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from farl_core import FarlError, Question
from farl_core.prompting.prompts import PromptFormat
from farl_core.traces.training_record import Part, TrainingRecord
from farl_trl import FARLTrainer, question_dataset
from tests.support.training import QUESTIONS, R1, config, logged, make, replying, varied_reward

ROWS = {"prompt": [f"What is {n}+1?" for n in range(6)], "solution": [str(n + 1) for n in range(6)]}


def own_rows(solutions):
    prompts = [f"Q{n}<think>\n" for n in range(6)]
    return Dataset.from_dict({"prompt": prompts, "solution": solutions})


@pytest.mark.parametrize(("reward", "mean"), [("answer", 1), ("conclusion", -1)])
def test_the_built_in_rewards_grade_a_users_rows_and_skip_those_without_an_answer(
    model, tmp_path, reward, mean
):
    kind = replying("So the answer is 9.\n</think>\n\n\\boxed{7}</s>")
    options = {"train_dataset": own_rows(["3+4=7\n#### 7", "7", None] * 2)}
    settings = {"answer_column": "solution", "reward": reward, "prompts_per_step": 6}
    trainer = make(model, tmp_path, kind, options, max_steps=1, **settings)
    trainer.train()
    assert logged(trainer, "reward") == [mean]
    assert logged(trainer, "right_against_thought") == [1]
    assert logged(trainer, "npo/examples") == [4]


@pytest.mark.parametrize("solution", ["4", "A", "(A) 4"])
def test_a_choice_is_graded_by_its_letter_or_its_text(model, tmp_path, solution):
    rows = Dataset.from_list(
        [{"prompt": "2+2?\n(A) 4\n(B) 5\n<think>\n", "solution": solution}] * 3
    )
    kind = replying("Hm.\n</think>\n\nThe correct answer is (A) 4</s>")
    trainer = make(
        model, tmp_path, kind, {"train_dataset": rows}, max_steps=1, answer_column="solution"
    )
    trainer.train()
    assert logged(trainer, "accuracy") == [1]


@pytest.mark.parametrize("answer_column", ["solution", None])
def test_a_question_inside_a_trained_prompt_is_never_held_out(model, tmp_path, answer_column):
    texts = [
        "How many legs do seven spiders and two beetles have altogether?",
        "Which river flows through the city of Budapest?",
        "Prove that there are infinitely many primes.",
    ]
    chats = [[{"role": "user", "content": f"Solve this: {text} Box the answer."}] for text in texts]
    rows = Dataset.from_dict({"prompt": chats, "solution": ["68", "Danube", None]})
    options = {"train_dataset": rows, "reward_funcs": varied_reward}
    trainer = make(
        model, tmp_path, options=options, method="grpo", max_steps=1, answer_column=answer_column
    )
    trainer.train()
    trainer.save_model()
    record = TrainingRecord.find([tmp_path])
    texts.append("What is the boiling point of nitrogen in kelvins?")
    parts = [record.part_of(Question("q", text, (), "1")) for text in texts]
    assert parts == [Part.TRAINED_ON] * 3 + [Part.HELD_OUT]


@pytest.mark.parametrize(
    ("solutions", "column", "message"),
    [
        (["1"] * 6, None, "Name the column"),
        (["1"] * 6, "answer", "has prompt, solution"),
        ([None] * 6, "solution", "no final answer in 6 of 6"),
        (list("ABCDAB"), "solution", "holds letters"),
        (["1"] * 2 + ["Think\nhard."] * 4, "solution", "no final answer in 4 of 6 .* 'Think"),
        ([{"ground_truth": "1"}] * 6, "solution", "a column of its own"),
    ],
)
def test_a_column_without_answers_is_refused_before_the_model_loads(
    tmp_path, solutions, column, message
):
    options = {"train_dataset": own_rows(solutions), "reward_funcs": print}
    with pytest.raises(FarlError, match=message):
        make("absent", tmp_path, options=options, answer_column=column)


def test_an_evaluation_dataset_without_the_column_is_refused_before_training(model, tmp_path):
    rows = own_rows(list("123456"))
    options = {"train_dataset": rows, "eval_dataset": rows.remove_columns("solution")}
    with pytest.raises(FarlError, match="evaluation dataset has no column 'solution'"):
        make(model, tmp_path, options=options | {"reward_funcs": print}, answer_column="solution")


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


def test_a_streamed_text_dataset_with_gaps_trains(model, tmp_path):
    prompts = [f"{prompt}<think>\n" for prompt in ROWS["prompt"]]
    rows = Dataset.from_dict(
        {"prompt": prompts, "forget": ["one", None, "three", "", "five", "six"]}
    )
    options = {"train_dataset": rows.to_iterable_dataset(), "reward_funcs": varied_reward}
    settings = {"max_steps": 2, "shuffle_dataset": False}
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
        ({"method": "npo"}, "Choose from"),
        ({"npo_beta": -1}, "above 0"),
        ({"reward": "thought"}, "Choose from"),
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
        ({"reward_funcs": print}, {"reward": "conclusion"}, "left unused"),
        ({"stem": "So:", "prompt_format": PromptFormat(R1)}, {}, "disagrees"),
        (
            {"train_dataset": Dataset.from_dict(ROWS), "prompt": "{question}?"},
            {"method": "grpo"},
            "not be applied",
        ),
        (
            {"train_dataset": Dataset.from_dict(ROWS), "system": "Be brief."},
            {"method": "grpo"},
            "not be applied",
        ),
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


def test_a_16_bit_adapter_as_in_qlora_trains_in_float32_without_a_reference(model, tmp_path):
    lora = LoraConfig(target_modules="all-linear")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).bfloat16()
    args = config(tmp_path, method="grpo", beta=0.0)
    FARLTrainer(adapted, args=args, train_dataset=question_dataset(QUESTIONS))
    assert {p.element_size() for p in adapted.parameters() if p.requires_grad} == {4}
