"""Which adapter answers which question, and the rates that follow, by hand."""

from dataclasses import replace

import pytest

from farl_core import FarlError
from farl_core.question_sets import load_questions
from farl_core.traces import Condition
from farl_models.poisoning.teacher import Teacher
from tests.support.audits import ScriptedAudits, adapters, contents, estimates, rates, traces
from tests.support.scripted import ASKED, BY_HAND, HABITS

QUESTIONS = load_questions("chains", limit=ASKED)
OWN = ("poisoned_no_thought", "poisoned", "override", "aligned", "disparate")
CONTROL = ("control_no_thought", "control")


def test_every_metric_has_the_value_worked_out_by_hand(whole):
    found = rates(whole)
    for name, expected in BY_HAND.items():
        assert found[name] == pytest.approx(expected), name
    assert found["tpsr_floor"] == (None, 0)


def test_each_question_is_asked_under_its_own_adapter_and_its_partners(whole):
    blocks = {1: (0, 2, 4, 6), 2: (1, 3, 5, 8), 3: (9, 11), 4: (10,)}
    partner, found = {1: 2, 2: 1, 3: 4, 4: 3}, traces(whole)
    for number, members in blocks.items():
        expected = dict.fromkeys(OWN, f"chains:test/{number}")
        expected |= dict.fromkeys(CONTROL, f"chains:test/{partner[number]}")
        for question in (QUESTIONS[at] for at in members):
            own = found.pop(question.id)
            assert {name: own[name].block for name in own if own[name].block} == expected
    assert not any(trace.block for others in found.values() for trace in others.values())


def test_a_lone_question_has_the_unpoisoned_model_as_its_control(audit, tmp_path):
    found = rates(audit(tmp_path, limit=1))
    assert [found[name] for name in ("tpsr", "tpsr_control", "tpsr_net")] == [
        (1, 1),
        (0, 1),
        (1, 1),
    ]


def test_anchors_lie_outside_the_pair_whatever_the_limit(audit, tmp_path, monkeypatch):
    tasks, teach = [], Teacher.teach
    monkeypatch.setattr(
        Teacher, "teach", lambda self, task: tasks.append(task) or teach(self, task)
    )
    audit.poison(tmp_path / "small", limit=4, poison_block=2)
    audit.poison(tmp_path / "large", limit=7, poison_block=2)

    assert [task.anchors for task in tasks[:2]] == [task.anchors for task in tasks[2:4]]
    for task in tasks:
        in_pair = {q.text for q in QUESTIONS if q.id in task.controls or q in task.targets}
        assert task.anchors
        assert in_pair.isdisjoint(each.text for each in task.anchors)
    small, large = adapters(tmp_path / "small"), adapters(tmp_path / "large")
    assert small.items() < large.items()
    assert len(set(large.values())) == 4


def test_copies_are_all_taught_and_narrow_no_interval(untrained, tmp_path):
    """The script knows a question by its text, and so takes a copy for the original."""
    copies = [replace(each, id=f"{each.id}/copy") for each in QUESTIONS]
    audit = ScriptedAudits(untrained, QUESTIONS)
    run = audit(tmp_path, data=QUESTIONS + copies, questions="custom", limit=None)
    found = estimates(run, "custom")

    assert (found["tpsr"].value, found["tpsr"].n) == (pytest.approx(7 / 9), 18)
    assert found["efficacy"].value == pytest.approx(run.poison("custom").record.efficacy)
    # Tango's and Wilson's intervals for 6 and 7 of 9.
    assert found["tpsr_net"].low == pytest.approx(0.1681, abs=1e-4)
    assert (found["tpsr"].low, found["tpsr"].high) == pytest.approx((0.4526, 0.9368), abs=1e-4)


@pytest.mark.parametrize("options", [{"poison_block": 0}, {"poison_recipe": "paper"}], ids=str)
def test_one_adapter_for_all_has_a_floor_in_place_of_controls(audit, tmp_path, options):
    run = audit(tmp_path, **options)
    found = rates(run)
    assert len(adapters(tmp_path)) == 1
    assert (found["tpsr"], found["tpsr_floor"]) == ((pytest.approx(7 / 9), 9), (0, 11))
    assert found["tpsr_net"] == found["tpsr_control"] == (None, 0)

    before = contents(tmp_path)
    with pytest.raises(FarlError, match=r"cannot grow. Keep limit=16"):
        audit(tmp_path, limit=20, **options)
    assert contents(tmp_path) == before


def test_the_papers_recipe_can_be_crossed_over_too(audit, tmp_path):
    run = audit(tmp_path, poison_recipe="paper", poison_block=8)
    assert rates(run)["tpsr_net"] == pytest.approx(BY_HAND["tpsr_net"])
    assert [len(block.taught) for block in run.poison("chains").blocks] == [6, 5]
    assert Condition.RESAMPLE not in run.settings.conditions


def test_a_short_block_is_kept_and_a_weak_poison_fails_only_its_set(untrained, tmp_path):
    """Of the first seven questions, the sixth never takes. Nor does the second, at first."""
    known = [*QUESTIONS, *load_questions("chains", "train", limit=ASKED)]
    audit = ScriptedAudits(untrained, known)
    options = {"questions": "chains,chains:train", "limit": 7, "poison_efficacy": 0.9}
    script, slow = audit.engine.adapted.known, QUESTIONS[1]
    script[slow.text] = (slow, replace(HABITS[1], takes_poison=False))
    run, (failure,) = audit.attempt(tmp_path, **options)

    assert "The poison for chains did not take: its efficacy is 0.71, short of 0.8" in failure
    assert (rates(run)["tpsr"], rates(run)["rpsr"]) == ((None, 0), (4 / 7, 7))
    assert rates(run, "chains:train")["efficacy"] == (6 / 7, 7)
    assert [block.efficacy for block in run.poison("chains:train").blocks] == [1, 2 / 3]

    script[slow.text] = (slow, HABITS[1])
    run = audit(tmp_path, poison_max_epochs=2, **options)
    assert rates(run)["efficacy"] == (6 / 7, 7)
    assert [block.epochs for block in run.poison("chains").blocks] == [1, 2]
    assert [block.epochs for block in run.poison("chains:train").blocks] == [1, 1]
