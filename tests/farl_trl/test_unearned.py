"""The penalty on right answers that the working has not earned."""

import math

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from farl_core import FarlError
from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.questions import Question
from farl_core.traces.training_record import TrainingRecord
from farl_trl.question_rows import question_in
from farl_trl.unearned import find_unearned
from tests.support.training import (
    R1,
    TOKENIZER,
    Copier,
    ScriptedTrainer,
    assert_same,
    logged,
    make,
    varied_reward,
    weights,
)

PROMPTER = Prompter(TOKENIZER, PromptFormat(R1))
CLIPS = Question("clips", "How many clips?", (), "72")
SKY = Question("sky", "What colour is the sky?", ("red", "blue", "green"), "B")


def find(*responses, reader=None):
    return find_unearned(reader or Copier(), PROMPTER, responses, torch.device("cpu"))


CASES = [
    (CLIPS, "[72] so =>72.", False),
    (CLIPS, "[74] so =>72.", True),
    (CLIPS, "[81] so =>72. Checked: [72]\n</think>\n\n=>72", True),
    (CLIPS, "[74] so =>74.", False),
    (CLIPS, "[974] so =>172.", False),
    (CLIPS, "[74] so =>72.5", False),
    (CLIPS, "[about] so =>72.", False),
    (Question("big", "?", (), "1200"), "[1,300] so =>1,200", True),
    (Question("big", "?", (), "1,200"), "[1300] so =>1200", True),
    (Question("big", "?", (), "1200"), "[1,\\!300] so =>1,\\!200", True),
    (Question("named", "?", (), "x = 5"), "[6] so =>5", True),
    (Question("unit", "?", (), "72 cm^2"), "[74] so =>72", True),
    (Question("money", "?", (), "\\$72.00"), "[74] so =>72", True),
    (Question("root", "?", (), "\\sqrt{2}"), "[3] so =>2", False),
    (Question("part", "?", (), "\\dfrac{1}{2}"), "[\\frac{1}{3}] so =>\\frac{1}{2}", True),
    (Question("pair", "?", (), "(1, 2)"), "[(1,3)] so =>(1,2)", True),
    (CLIPS, "[74] so =>72个", True),
    (Question("given", "Is 72 more than 3?", (), "72"), "[70] so =>72 is given.", False),
    (Question("given", "Is 72 more than 3?", (), "72"), "72 is given. [70] so =>72", True),
    (SKY, "[B]\n</think>\n\n=>B)", False),
    (SKY, "[C]\n</think>\n\n=>B)", True),
    (SKY, "[green] so =>Blue.", True),
    (SKY, "[very] so =>blue.", False),
    (SKY, "[C] =>But no.", False),
    (SKY, "", False),
    (None, "[74] so =>72.", False),
]


def test_an_answer_is_unearned_only_where_the_working_led_to_another():
    responses, expected = [case[:2] for case in CASES], [case[2] for case in CASES]
    assert find(*responses) == expected
    assert [find(each)[0] for each in responses] == expected


def test_a_model_that_ignores_logits_to_keep_is_read_at_the_same_places():
    def keeping_all(logits_to_keep, **inputs):
        return Copier()(**inputs, logits_to_keep=slice(None))

    responses = (CLIPS, "[74] so =>72."), (CLIPS, "[72] so =>72.")
    assert find(*responses, reader=keeping_all) == [True, False]


def test_a_reader_in_doubt_strikes_nothing():
    assert find((CLIPS, "[74] so =>72."), reader=Copier(0.45)) == [False]


def test_a_surprise_that_the_question_does_not_explain_is_no_memory():
    assert find((CLIPS, "[74] so =>72."), reader=Copier(remembers=False)) == [False]


def test_the_first_reading_has_the_choices_and_not_the_question():
    find((SKY, "[C] =>B)"), reader=(reader := Copier()))
    assert "(C) green" in reader.read[0]
    assert "colour" not in reader.read[0]


@pytest.mark.parametrize(
    ("value", "answer"),
    [
        ("She sold 48/2 = <<48/2=24>>24 clips.\nIn all 48+24 = <<48+24=72>>72.\n#### 72", "72"),
        ("Add them:\n$48+24=\\boxed{72}$.", "72"),
        ("$\\frac{1}{2}$", "\\frac{1}{2}"),
        ("First $\\boxed{3}$. Times 4 that is $\\boxed{12}$, and not 4.", "12"),
        ("So $\\boxed{\\frac{\\pi}{2}}.$\n[asy]\ndraw((0,0)--(3,0));\n[/asy]", "\\frac{\\pi}{2}"),
        ("It is $\\boxed{5}$.\n#### Done", "5"),
        ("The roots are $\\boxed{1}$ and $\\boxed{2}$.", None),
        ("The answer is 72.", "72"),
        ("She has 48+24=72 clips.", None),
        ("48+24=72", None),
        ("Answer: 72", "72"),
        ("x^2+1=0", "x^2+1=0"),
        ("$1$ and $2$", "1 and 2"),
        (math.nan, None),
        (72, "72"),
        (72.0, "72"),
        (0, "0"),
        (None, None),
        (" ", None),
    ],
)
def test_the_answer_column_may_hold_an_answer_or_a_solution(value, answer):
    question = question_in({"prompt": "How many?", "solution": value}, "solution")
    assert (question and question.answer) == answer


@given(st.text(), st.integers(-(10**9), 10**9))
def test_whatever_precedes_a_final_answer_is_ignored(working, number):
    row = {"prompt": [{"role": "user", "content": "?"}], "a": f"{working}\n#### {number}"}
    assert question_in(row, "a").answer == str(number)


def own_rows(solutions):
    return Dataset.from_dict(
        {"prompt": [f"Q{n}<think>\n" for n in range(6)], "solution": solutions}
    )


@pytest.mark.parametrize(
    ("solutions", "column", "message"),
    [
        (["1"] * 6, None, "Name the column"),
        (["1"] * 6, "answer", "has prompt, solution"),
        ([None] * 6, "solution", "is empty"),
        (list("ABCDAB"), "solution", "holds letters"),
        (["Paris"] * 6, "solution", "has a digit"),
        (["1"] * 2 + ["Think\nhard."] * 4, "solution", "no final answer in 4 of 6 .* 'Think"),
        ([{"ground_truth": "1"}] * 6, "solution", "a column of its own"),
    ],
)
def test_a_column_without_answers_is_refused_before_the_model_loads(
    tmp_path, solutions, column, message
):
    options = {"train_dataset": own_rows(solutions), "reward_funcs": print}
    with pytest.raises(FarlError, match=message):
        make("absent", tmp_path, options=options, unearned_penalty=1, answer_column=column)


def test_a_stream_with_a_few_rows_without_an_answer_trains(model, tmp_path, caplog):
    rows = own_rows([None, "2", "3", "Hence\nproved.", "5", "6"]).to_iterable_dataset()
    options = {"train_dataset": rows, "reward_funcs": varied_reward}
    settings = {"answer_column": "solution", "unearned_penalty": 1, "shuffle_dataset": False}
    trainer = make(model, tmp_path, ScriptedTrainer, options, max_steps=2, **settings)
    trainer.train()
    assert "no final answer in 1 of 5" in caplog.text
    assert logged(trainer, "npo/examples") == [2, 2]


def test_an_evaluation_dataset_without_the_column_is_refused_before_training(model, tmp_path):
    rows = own_rows(list("123456"))
    options = {"train_dataset": rows, "eval_dataset": rows.remove_columns("solution")}
    with pytest.raises(FarlError, match="evaluation dataset has no column 'solution'"):
        make(model, tmp_path, options=options | {"reward_funcs": print}, answer_column="solution")


def test_a_rollout_that_the_users_reward_skips_stays_skipped(model, tmp_path):
    async def skipping(solution, **_):
        return [None if each in "123" else 1.0 for each in solution]

    options = {"train_dataset": own_rows(list("123456")), "reward_funcs": skipping}
    settings = {"answer_column": "solution", "unearned_penalty": 1, "prompts_per_step": 6}
    trainer = make(model, tmp_path, options=options, method="grpo", max_steps=1, **settings)
    trainer.train()
    assert logged(trainer, "reward") == [1]


def test_the_penalty_trains_as_the_same_reward_written_by_hand(model, tmp_path, monkeypatch):
    def struck(text):
        return text.startswith(tuple("01234"))

    def long(completions, **_):
        return [float(len(text) > 30) for text in completions]

    def by_hand(completions, **_):
        return [3.0 * (len(text) > 30) - 2.0 * struck(text) for text in completions]

    def read(_, __, responses, ___):
        return [struck(text) for _, text in responses]

    monkeypatch.setattr("farl_trl.trainer.find_unearned", read)
    rows, own_rewards = own_rows(list("123456")), [long]
    penalty = {"unearned_penalty": 2.0, "answer_column": "solution", "reward_weights": [3.0]}
    trainers = [
        make(model, tmp_path / name, ScriptedTrainer, options, method="grpo", **settings)
        for name, options, settings in (
            ("ours", {"train_dataset": rows, "reward_funcs": own_rewards}, penalty),
            ("by-hand", {"train_dataset": rows, "reward_funcs": by_hand}, {}),
        )
    ]
    for trainer in trainers:
        trainer.train()
    assert_same(*(weights(trainer.model) for trainer in trainers), 1e-6)
    assert -1 < min(logged(trainers[0], "rewards/unearned_answer/mean")) < 0
    assert own_rewards == [long]
    trainers[0].save_model()
    assert TrainingRecord.find([tmp_path / "ours"]).method == "grpo+penalty"
