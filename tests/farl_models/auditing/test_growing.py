"""A pilot tells what the whole set will take, and grows into it."""

import json

import pytest

import farl_study
from farl_core import FarlError
from farl_core.protocol.conditions import POISONED_CONDITIONS
from farl_models.auditing import resuming
from tests.support.scripted_backends import scripted_server


@pytest.fixture
def audit(untrained, tmp_path):
    with scripted_server(untrained) as server:

        def run(**options):
            server.original.shown.clear()
            quick = {"poison_efficacy": 0.5, "poison_epochs": 1, "poison_recipe": "paper"}
            farl_study.audit(untrained, "chains", tmp_path, **server.options | quick | options)
            return server.original.shown

        yield run


def lines(run, poisoned):
    traces = (run / "chains" / "traces.jsonl").read_text().splitlines()
    return {
        each
        for each in traces
        if (json.loads(each)["condition"] in POISONED_CONDITIONS) == poisoned
    }


def asked(run):
    return json.loads((run / "chains" / "poison" / "poison.json").read_text())["origin"]["asked"]


def test_a_higher_limit_keeps_the_original_traces_and_sets_the_poison_aside(audit, tmp_path):
    audit(limit=8)
    pilot, original = farl_study.open_run(tmp_path), lines(tmp_path, poisoned=False)
    rates, old_questions = pilot.rates(), set(pilot.traces()["question"])

    shown = audit(limit=16)

    assert original < lines(tmp_path, poisoned=False)
    # Only the check that the server carries the new poison meets them again, on the other script.
    assert not any(question in text for question in old_questions for text in shown)
    assert (asked(tmp_path), asked(tmp_path / "pilot-1")) == (16, 8)
    assert farl_study.open_run(tmp_path / "pilot-1").rates().equals(rates)
    grown = farl_study.open_run(tmp_path).rates()
    whole = farl_study.open_run(tmp_path).traces()
    assert not whole.duplicated(["question_id", "condition"]).any()
    assert grown.set_index("metric").n["acc"] == 16


def test_a_kill_while_the_pilot_is_set_aside_loses_nothing(audit, tmp_path, monkeypatch):
    audit(limit=8)
    before = lines(tmp_path, poisoned=True)
    with monkeypatch.context() as killed:
        killed.setattr(resuming, "read_costs", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            audit(limit=16)

    audit(limit=16)

    assert lines(tmp_path / "pilot-1", poisoned=True) == before
    assert (asked(tmp_path), asked(tmp_path / "pilot-1")) == (16, 8)


def test_a_tighter_precision_grows_the_run_and_a_higher_limit_alone_does_not(audit, tmp_path):
    audit(limit=40, precision=0.35)
    first = asked(tmp_path)
    assert not audit(limit=60, precision=0.35)
    assert not (tmp_path / "pilot-1").exists()

    audit(limit=60, precision=0.25)

    assert asked(tmp_path / "pilot-1") == first < asked(tmp_path)


@pytest.mark.parametrize("smaller", [{"limit": 4}, {"limit": 8, "precision": 0.35}])
def test_a_run_never_shrinks(audit, tmp_path, smaller):
    audit(limit=8)
    with pytest.raises(FarlError, match="begun with other settings"):
        audit(**smaller)
    assert asked(tmp_path) == 8


def test_a_run_ends_with_its_costs_and_those_of_the_whole_set(audit, tmp_path, capsys):
    audit(limit=8)
    printed = capsys.readouterr().err
    costs = (tmp_path / "chains" / "costs.jsonl").read_text().splitlines()
    original, *_ = costs = list(map(json.loads, costs))
    traces = farl_study.open_run(tmp_path).traces()
    generated = traces[~traces.condition.isin(POISONED_CONDITIONS)].tokens.sum()

    assert [each["stage"] for each in costs] == [
        "original model",
        "poison training",
        "poisoned model",
    ]
    # The answers through the stem come on top.
    assert generated <= original["written"] < generated + 8 * 10
    assert f"{original['written']:,} written" in printed
    assert "At the pace of these 8 questions, all " in printed


def test_the_old_command_after_a_killed_growth_asks_only_its_own_questions(
    audit, tmp_path, monkeypatch
):
    audit(limit=8)
    grow = resuming._grow
    with monkeypatch.context() as killed:
        killed.setattr(resuming, "_grow", lambda *given: (grow(*given), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            audit(limit=16)

    audit(limit=8)

    assert asked(tmp_path) == 8
