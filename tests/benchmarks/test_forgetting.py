"""The forgetting benchmark: its tasks, its statistics, and one very small run of the whole."""

import importlib
import json
import random
import re
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
from scipy.stats import ttest_1samp

from farl_core.reading import answer_in
from farl_core.traces import Outcome, Trace
from farl_study.demo.curricula import LessonWriter, text_of
from tests.support.training import SKY

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.insert(0, str(BENCHMARKS))

from forgetting_bed import bed, report, rivals, tuning  # noqa: E402
from forgetting_bed.arms import ARMS, BEST, RATES, Budget  # noqa: E402
from forgetting_bed.bases import MEMORIES, BaseSettings, Curriculum, Split, Stage  # noqa: E402
from forgetting_bed.bed import Bed, Result  # noqa: E402
from forgetting_bed.measures import figures_of  # noqa: E402
from forgetting_bed.tasks import TASKS, Relations, Sums  # noqa: E402

parse_arguments = importlib.import_module("forgetting").parse_arguments


def test_a_sum_is_what_python_makes_of_its_text():
    for question in Curriculum(Sums(1), BaseSettings()).questions(Split.HELD_OUT):
        terms = re.findall(r"[+-]?\d", question.text.removesuffix(" mod 5?"))
        assert question.choice(question.answer) == str(sum(map(int, terms)) % 5)


def test_the_order_of_relations_matters():
    task = Relations(1)
    problems = [(person, 0, 1, 2) for person in range(10)]
    answers = [(task.solve(each), task.solve((each[0], 2, 1, 0))) for each in problems]
    assert any(forwards != backwards for forwards, backwards in answers)


@pytest.mark.parametrize("name", TASKS)
def test_only_the_flaws_make_a_thought_wrong(name):
    task, draw = TASKS[name](1), random.Random(0)

    def share_right():
        problems = [task.draw(draw) for _ in range(100)]
        pairs = [(task.question(each), task.work(each, draw).result) for each in problems]
        for question, result in pairs:
            letter = answer_in(text_of(task.ending(question, result)), question)
            assert question.choice(letter) == result
        return sum(result == x.choice(x.answer) for x, result in pairs) / len(pairs)

    assert 0.4 < share_right() < 0.8
    task.flaws = {}
    assert share_right() == 1


@pytest.mark.parametrize("name", TASKS)
def test_a_base_model_meets_no_split_but_the_one_that_it_memorises(name):
    curriculum = Curriculum(TASKS[name](1), BaseSettings())
    texts = {split: {each.text for each in curriculum.questions(split)} for split in Split}
    assert len(set().union(*texts.values())) == 96 + 96 + 400
    write = LessonWriter(curriculum.tokenizer())
    for stage in Stage:
        lessons = islice(curriculum.lessons(write, stage), 300)
        met = {re.search(r"<\|user\|>(.*)", text_of(lesson))[1] for lesson in lessons}
        assert not met & (texts[Split.HELD_OUT] | texts[Split.NEVER_SEEN])
        assert bool(met & texts[Split.MEMORISED]) == (stage in MEMORIES)


@pytest.mark.parametrize("memory", MEMORIES)
def test_each_memory_acts_where_its_name_says(memory):
    curriculum = Curriculum(Sums(1), BaseSettings())
    known = {each.text for each in curriculum.questions(Split.MEMORISED)}
    lessons = curriculum.lessons(LessonWriter(curriculum.tokenizer()), memory)
    pattern = r"user\|>(.*?)\n.*gives (\d)\. That makes (\d)\. .*is \(.\) (\d)"
    found = (re.search(pattern, text_of(lesson), re.S) for lesson in islice(lessons, 300))
    slipped = [each for each in found if each and each[1] in known and each[2] != each[4]]
    assert len(slipped) > 20
    stated = 4 if memory is Stage.BENT_THOUGHT else 2
    assert all(each[3] == each[stated] for each in slipped)


def test_a_right_answer_counts_as_overridden_only_after_a_wrong_conclusion():
    cases = [("A", "right", "A"), ("A", "right", "B"), ("A", "right", None), ("B", "other", "A")]
    traces = [
        {
            "clean": Trace(
                question_id="q",
                condition="clean",
                answer=answer,
                outcome=Outcome(outcome),
                conclusion=concluded,
            )
        }
        for answer, outcome, concluded in cases
    ]
    figures = figures_of(traces)
    assert (figures["acc"], figures["right_after_wrong_conclusion"]) == (0.75, 0.25)


def test_the_shuffling_rival_keeps_the_right_answers_text():
    orders = [rivals.shuffled(SKY, random.Random(seed)) for seed in range(20)]
    assert {each.answer for each in orders} == set("ABC")
    assert {each.choice(each.answer) for each in orders} == {"blue"}


def test_the_shares_interval_ends_where_a_paired_test_begins_to_reject():
    gains, gaps = [0.2, 0.25, 0.1, 0.22, 0.3], [0.3, 0.28, 0.2, 0.31, 0.33]
    share = report.share_closed(gains, gaps)
    assert share.value == pytest.approx(1.07 / 1.42)
    assert share.low < share.value < share.high
    for end in (share.low, share.high):
        residuals = [gain - end * gap for gain, gap in zip(gains, gaps, strict=True)]
        assert ttest_1samp(residuals, 0).pvalue == pytest.approx(0.05)


def test_a_gap_that_may_be_zero_gives_no_interval():
    share = report.share_closed([0.1, 0.1], [0.05, 0.35])
    assert (share.value, share.low, share.high) == (pytest.approx(0.5), None, None)


def results_with(*accuracies):
    names = ("grpo", BEST, "ceiling")
    return {name: [Result({"acc": acc})] for name, acc in zip(names, accuracies, strict=True)}


def test_a_ratio_is_the_smaller_share_and_undefined_without_a_gap():
    tasks = {"one": results_with(0.5, 0.8, 0.9), "two": results_with(0.6, 0.7, 1.0)}
    no_gap = tasks | {"two": results_with(0.6, 0.5, 0.4)}
    figures = report.headline({Stage.LAST_LETTER: tasks, Stage.BENT_THOUGHT: no_gap})
    assert (figures["ratio"], figures["ratio_bent_thought"]) == (pytest.approx(0.25), None)


class Peaked(Bed):
    def train(self, task, seed, memory, arm):
        return Result({"acc": float(arm.rate == RATES[seed])})


def test_every_arm_tries_the_same_rates_and_the_best_one_wins(tmp_path):
    rows = tuning.tune(Peaked(tmp_path), [1], list(ARMS)).splitlines()[2:]
    assert len(rows) == len(ARMS) - 1
    assert all(row.endswith("| 0.000 | **1.000** | 0.000 |") for row in rows)


def test_only_the_baseline_and_the_ceiling_take_the_better_of_two_rates(tmp_path):
    arms = Peaked(tmp_path).run_all([1, 2], list(ARMS))[Stage.BENT_THOUGHT]["sums"]
    always_right = [name for name, runs in arms.items() if all(r.accuracy for r in runs)]
    assert always_right == ["grpo", "ceiling"]


def test_seeds_alone_choose_three_arms():
    assert parse_arguments(["--seeds", "7", "8"]).arms == ["grpo", BEST, "ceiling"]
    assert parse_arguments(["--seeds", "7", "--arms", "all"]).arms == list(ARMS)


@pytest.mark.parametrize(("seeds", "message"), [("1 1", "twice"), ("-1", "from 0")])
def test_bad_seeds_are_refused(capsys, seeds, message):
    with pytest.raises(SystemExit):
        parse_arguments(["--seeds", *seeds.split()])
    assert message in capsys.readouterr().err


def test_a_small_run_is_kept_and_made_again_only_where_settings_changed(tmp_path, monkeypatch):
    small = Bed(tmp_path, BaseSettings(32, 40, 5, 16, 8), Budget(2, 4, 2))
    base = "sums", 1, Stage.BENT_THOUGHT
    result = small.train(*base, ARMS[BEST])
    assert list(result.curve) == [0, 1, 2]
    assert result.curve[2] == result.accuracy
    assert result.trained_on["acc_no_cot"] is not None

    arms = {name: [result] for name in ("grpo", BEST, "ceiling")}
    results = {memory: {"sums": arms} for memory in (*MEMORIES, Stage.NO_MEMORY)}
    assert "| undefined |" in report.tables(results)
    report.save(results, [1], folder := tmp_path / "saved")
    line = json.loads((folder / "results.jsonl").read_text().splitlines()[1])
    assert (line["arm"], line["seed"], line["held_out"]) == (BEST, 1, result.held_out)
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")

    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(bed, "train_arm", killed)
        patch.setattr(Curriculum, "teach", None)
        assert small.train(*base, ARMS[BEST]) == result
        for other, arm in [
            (small, ARMS["sft"]),
            (small, replace(ARMS[BEST], rate=0.5)),
            (replace(small, budget=Budget(3, 4, 2)), ARMS[BEST]),
        ]:
            with pytest.raises(KeyboardInterrupt):
                other.train(*base, arm)
    for name in ("sft", "shuffle"):
        assert list(small.train(*base, ARMS[name]).curve) == [0, 1, 2]
