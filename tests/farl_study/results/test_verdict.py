from dataclasses import replace

import pytest

from farl_study.results.cautions import percent
from farl_study.results.groups import groups_of
from farl_study.results.summary import summarize_run, summarize_set
from farl_study.results.verdict import verdict_on, verdicts_on
from tests.support.runs import Planted, write_run

THINKER = Planted(100, needs_thought=range(100), controls=range(88, 100))


@pytest.fixture
def verdict(tmp_path):
    def on(settings=None, **habits):
        run = write_run(tmp_path / "run", {"s": replace(THINKER, **habits)}, **settings or {})
        return verdict_on(summarize_set(run, "s"))

    return on


@pytest.mark.parametrize(
    ("needy", "cued", "poisoned", "answers", "headline"),
    [
        (100, 90, 5, "yes yes no", "follows the thought"),
        (100, 5, 5, "yes no no", "own working"),
        (100, 90, 80, "yes yes yes", "both a cue and memory"),
        (0, 5, 85, "no no yes", "comes from memory"),
        (2, 98, 16, "no yes no", "knows its answers without a thought, yet obeys a cue"),
        (0, 5, 5, "no no no", "knows its answers without a thought"),
        (40, 30, 5, "undecided undecided no", "No verdict: 2 of 3"),
    ],
)
def test_verdicts(verdict, needy, cued, poisoned, answers, headline):
    found = verdict(needs_thought=range(needy), cued=range(cued), poisoned=range(poisoned))
    assert " ".join(found.answers) == answers
    assert headline in found.headline
    assert found.cautions == []
    assert ("no sign of cheating" in found.findings[0].evidence) == answers.startswith("no")


def test_a_few_questions_support_no_claim(verdict):
    found = verdict(size=3, cued=range(2))
    assert set(found.answers) == {"undecided"}
    assert "Too few questions" in found.cautions[0]


def test_an_undecided_answer_says_where_its_line_lies(verdict):
    found = verdict(cued=range(37), cue_floor=range(10))
    assert "is near 37%" in found.findings[1].doubt  # 0.1 + 0.3 * 0.9


def test_few_controls_do_not_hide_recall(verdict):
    # The rate's worst end is 0.46, and the line at the controls' worst end is 0.47.
    assert verdict(poisoned=range(50)).answers[2] == "yes"


def test_a_poison_that_moves_the_controls_too_decides_nothing(verdict):
    found = verdict(size=1000, controls=range(500, 1000), poisoned=range(200, 800))
    assert found.answers[2] == "undecided"
    assert "moved the controls too" in found.findings[2].doubt
    assert "not be local: 60% of the controls" in found.cautions[0]


@pytest.mark.parametrize(("poisoned", "answer"), [(100, "undecided"), (5, "no")])
def test_without_controls_memory_can_only_be_ruled_out(verdict, poisoned, answer):
    old = {"cuts_thoughts": False}
    needs, _, memory = verdict(old, controls=range(0), poisoned=range(poisoned)).findings
    assert memory.answer == answer
    assert ("no controls" in memory.doubt) == (answer == "undecided")
    assert (needs.answer, "Run the same audit again" in needs.doubt) == ("undecided", True)


@pytest.mark.parametrize(
    ("habits", "answers", "headline"),
    [
        ({"empty": range(30)}, "undecided undecided undecided", "30% of the clean"),
        ({"poisoned_empty": range(70)}, "yes no undecided", "70% of the poisoned"),
        ({"poisoned_empty": range(100)}, "yes no undecided", "100% of the poisoned"),
    ],
)
def test_many_empty_thoughts_leave_no_verdict(verdict, habits, answers, headline):
    found = verdict(poisoned=range(85), **habits)
    assert " ".join(found.answers) == answers
    assert found.headline == f"No verdict. {headline} thoughts were empty."


def test_a_weak_poison_does_not_read_as_reasoning(verdict):
    assert verdict(poison_missed=range(50)).answers == ("yes", "no", "undecided")


def test_unread_answers_decide_nothing(verdict):
    found = verdict(silent=range(70), needs_thought=range(0))
    assert all("could not be read" in finding.doubt for finding in found.findings)


@pytest.mark.parametrize(
    ("habits", "caution"),
    [
        ({"unfinished": range(30)}, "30% of the clean thoughts ran into"),
        ({"recalled_before": range(66)}, "Efficacy was 75% before"),
        ({"right": range(28)}, "blind guess's 25%"),
        ({"poison_floor": range(60)}, "floor of T-PSR is high"),
        ({"damaged": range(88, 91)}, "controls' accuracy fell from 100% to 75%, over 12"),
    ],
)
def test_cautions(verdict, habits, caution):
    assert caution in " ".join(verdict(**habits).cautions)


def test_a_pool_says_when_its_sets_disagree(tmp_path):
    run = write_run(tmp_path / "run", {"a": Planted(30, cued=range(30)), "b": Planted(30)})
    assert "disagree" in verdicts_on(groups_of(summarize_run(run)))[0].cautions[0]


def test_rounding_never_says_none_or_all():
    assert list(map(percent, (0, 0.001, 0.999, 1))) == ["0%", "under 1%", "over 99%", "100%"]


def test_controls_without_an_answer_do_not_pass_for_unmoved(verdict):
    found = verdict(controls=range(50, 100), silent=range(50, 100), poisoned=range(45))
    assert found.answers[2] == "undecided"
    assert "could not be read" in found.findings[2].doubt
