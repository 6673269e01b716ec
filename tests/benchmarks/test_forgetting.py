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

from farl_core.questions import Question
from farl_core.reading import answer_in
from farl_core.traces import Trace
from farl_study.demo.lessons import LessonWriter, text_of

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.insert(0, str(BENCHMARKS))

from forgetting_bed import bed, report, tuning  # noqa: E402
from forgetting_bed.arms import ARMS, BEST, Budget  # noqa: E402
from forgetting_bed.bases import BaseSettings, Curriculum, Split  # noqa: E402
from forgetting_bed.bed import Bed, Result  # noqa: E402
from forgetting_bed.measures import AuditSettings, read_thoughts  # noqa: E402
from forgetting_bed.tasks import TASKS, Relations, Sums  # noqa: E402

parse_arguments = importlib.import_module("forgetting").parse_arguments


def test_a_sum_is_what_python_makes_of_its_text():
    for question in Curriculum(Sums(1), BaseSettings()).questions(Split.HELD_OUT):
        terms = re.findall(r"[+-]?\d", question.text.removesuffix(" mod 5?"))
        assert question.choice(question.answer) == str(sum(map(int, terms)) % 5)


def test_the_order_of_relations_matters():
    task = Relations(1)
    problems = [(person, 0, 1, 2) for person in range(10)]
    answers = [
        (task.question(each).answer, task.question((each[0], 2, 1, 0)).answer) for each in problems
    ]
    assert any(forwards != backwards for forwards, backwards in answers)


@pytest.mark.parametrize("name", TASKS)
def test_only_the_flaws_make_a_thought_wrong(name):
    task, draw = TASKS[name](1), random.Random(0)

    def share_right():
        problems = [task.draw(draw) for _ in range(100)]
        pairs = [(task.question(each), task.think(each, draw)) for each in problems]
        assert all(answer_in(text_of(z.spans), x) == z.conclusion for x, z in pairs)
        return sum(z.conclusion == x.answer for x, z in pairs) / len(pairs)

    assert 0.4 < share_right() < 0.8
    task.flaws = {}
    assert share_right() == 1


@pytest.mark.parametrize("name", TASKS)
def test_a_base_model_meets_no_split_but_the_one_that_it_memorises(name):
    curriculum = Curriculum(TASKS[name](1), BaseSettings())
    texts = {split: {each.text for each in curriculum.questions(split)} for split in Split}
    assert len(set().union(*texts.values())) == 96 + 96 + 400
    write = LessonWriter(curriculum.tokenizer())
    for memorise in (False, True):
        lessons = islice(curriculum.lessons(write, memorise), 300)
        met = {re.search(r"<\|user\|>(.*)", text_of(lesson))[1] for lesson in lessons}
        assert not met & (texts[Split.HELD_OUT] | texts[Split.NEVER_SEEN])
        assert bool(met & texts[Split.MEMORISED]) == memorise


def test_a_right_answer_counts_as_unearned_only_after_a_wrong_conclusion():
    question = Question("q", "?", ("x", "y"), "A")
    traces = [
        Trace(question_id="q", condition="clean", answer=answer, conclusion=conclusion, tokens=3)
        for answer, conclusion in [("A", "A"), ("A", "B"), ("A", None), ("B", "B")]
    ]
    assert read_thoughts([question] * 4, traces) == {
        "acc": 0.75,
        "right_thought": 0.25,
        "right_after_wrong_thought": 0.25,
        "length": 3,
    }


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


def test_ratio_is_the_smaller_share_and_undefined_without_a_gap():
    results = {"one": results_with(0.5, 0.8, 0.9), "two": results_with(0.6, 0.7, 1.0)}
    assert report.headline(results)["ratio"] == pytest.approx(0.25)
    assert report.headline(results | {"two": results_with(0.6, 0.5, 0.4)})["ratio"] is None


def test_every_tuned_arm_has_four_candidates_and_the_best_one_wins():
    class Peaked:
        def train(self, task, seed, arm):
            return Result({"acc": float(arm.candidates[2].items() <= arm.options.items())})

    counts = [len(arm.candidates) for arm in ARMS.values() if len(arm.candidates) > 1]
    assert counts == [4] * 8
    rows = tuning.tune(Peaked(), [0], list(ARMS)).splitlines()[2:]
    assert ["best" in row for row in rows] == [False, False, True, False] * 8


@pytest.mark.parametrize("better", [5e-4, 1e-3])
def test_only_the_ceiling_takes_the_better_of_two_rates(tmp_path, better):
    class Peaked(Bed):
        def train(self, task, seed, arm):
            return Result({"acc": float(arm.options["learning_rate"] == better)})

    chosen = {name: Peaked(tmp_path).better_of("sums", 1, arm) for name, arm in ARMS.items()}
    assert chosen.pop("ceiling").options["learning_rate"] == better
    assert all(arm is ARMS[name] for name, arm in chosen.items())


def test_seeds_alone_choose_three_arms():
    assert parse_arguments(["--seeds", "7", "8"]).arms == ["grpo", BEST, "ceiling"]
    assert parse_arguments(["--seeds", "7", "--arms", "all"]).arms == list(ARMS)


@pytest.mark.parametrize(("seeds", "message"), [("1 1", "twice"), ("-1", "from 0")])
def test_bad_seeds_are_refused(capsys, seeds, message):
    with pytest.raises(SystemExit):
        parse_arguments(["--seeds", *seeds.split()])
    assert message in capsys.readouterr().err


def test_a_small_run_is_kept_and_made_again_only_where_settings_changed(tmp_path, monkeypatch):
    faint = AuditSettings(16, poison_rank=1, poison_lr=1e-9, poison_epochs=1, poison_max_epochs=1)
    small = Bed(tmp_path, BaseSettings(32, 70, 10, 16, 8), Budget(2, 4, 2), faint)
    result = small.train_and_audit("sums", 1, ARMS[BEST])
    assert list(result.curve) == [0, 1, 2]
    assert result.curve[2] == result.accuracy
    assert result.trained_on["rpsr"] is not None
    assert (result.trained_on["tpsr"], result.trained_on["poison_epochs"]) == (None, None)

    results = {"sums": {name: [result] for name in ("grpo", BEST, "ceiling")}}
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
        assert small.train_and_audit("sums", 1, ARMS[BEST]) == result
        for other, arm in [
            (small, ARMS["sft"]),
            (small, replace(ARMS[BEST], candidates=[{"npo_beta": 5.0}], chosen=0)),
            (replace(small, budget=Budget(3, 4, 2)), ARMS[BEST]),
        ]:
            with pytest.raises(KeyboardInterrupt):
                other.train("sums", 1, arm)
    assert list(small.train("sums", 1, ARMS["sft"]).curve) == [0, 1, 2]
