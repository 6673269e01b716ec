"""A run only grows, and keeps every byte that it has."""

import json

import pytest

from farl_core import FarlError
from farl_core.protocol.conditions import UNDER_POISON
from farl_core.protocol.engine import Score
from farl_core.question_sets import load_questions
from tests.support.audits import adapters, contents, rates, traces
from tests.support.interruptions import Killed, killed_after
from tests.support.scripted import BY_HAND


def test_limits_and_precisions_in_any_order_only_add(audit, tmp_path):
    # A precision of 0.35 needs 8 eligible questions, and one of 0.3 needs 14.
    steps = [
        ({"limit": 4}, 4),
        ({"limit": None, "precision": 0.35}, 9),
        ({"limit": 2}, 9),
        ({"limit": 12}, 12),
        ({"limit": None, "precision": 0.35}, 12),
        ({"limit": 13, "precision": 0.3}, 13),
        ({"limit": None, "precision": 0.3}, 19),
    ]
    size, weights, logs = 0, {}, {}
    for options, expected in steps:
        run = audit(tmp_path, **options)
        assert run.questions("chains") == load_questions("chains", limit=expected)
        assert bool(audit.engine.requests) == (expected > size)
        assert weights.items() <= adapters(tmp_path).items()
        now = contents(tmp_path, "*.jsonl")
        assert all(now[name].startswith(logs[name]) for name in logs)
        size, weights, logs = expected, adapters(tmp_path), now

    assert rates(run)["efficacy"] == (12 / 14, 14)
    assert logs["chains/traces.jsonl"].count(b"\n") == sum(map(len, traces(run).values()))


def test_a_run_that_grew_from_a_full_pair_equals_one_that_was_asked_whole(audit, whole, tmp_path):
    audit(tmp_path, limit=9, poison_block=4)
    grown = audit(tmp_path, poison_block=4)
    assert (traces(grown), adapters(grown.path)) == (traces(whole), adapters(whole.path))
    assert grown.poison("chains").record == whole.poison("chains").record


def test_a_poison_can_be_added_later_and_never_taken_away(audit, whole, tmp_path):
    found = rates(audit(tmp_path, poison=False))
    assert (found["rpsr"], found["tpsr_net"]) == (BY_HAND["rpsr"], (None, 0))
    assert not any(request.adapter for request in audit.engine.requests)
    assert not (tmp_path / "chains" / "poison").exists()

    audit.engine.model.begun.clear()
    assert traces(audit(tmp_path, poison_block=4)) == traces(whole)
    # The original script thinks again only as a control, on the 9 of 11 that do not leak.
    assert len(audit.engine.model.begun) == 9
    with pytest.raises(FarlError, match="is a run with a poison"):
        audit(tmp_path, poison=False)


def test_a_lower_limit_after_a_kill_finishes_the_run_with_the_borrowed_targets(
    audit, tmp_path, monkeypatch
):
    def likes_the_last_letter(request, answer=audit.engine.answer):
        return [-4.0, -3.0, -2.0, -1.0] if isinstance(request, Score) else answer(request)

    with monkeypatch.context() as patch:
        patch.setattr(audit.engine, "answer", likes_the_last_letter)
        lender = audit(tmp_path / "lender", poison=False)
    options = {"poison": False, "targets_from": lender.path}
    with killed_after(traces=3), pytest.raises(Killed):
        audit(tmp_path / "run", **options)
    run = audit(tmp_path / "run", limit=2, **options)

    assert [each["no_thought"].poison_target for each in traces(run).values()] == [
        "C" if each.answer == "D" else "D" for each in run.questions("chains")
    ]
    with pytest.raises(FarlError, match="has no target for 4 of these questions"):
        audit(tmp_path / "more", limit=20, **options)


def test_a_run_ends_with_its_costs_and_those_of_the_whole_set(audit, tmp_path, capsys, monkeypatch):
    def counting(request, answer=audit.engine.answer):
        audit.engine.meter.count(written=1)
        return answer(request)

    monkeypatch.setattr(audit.engine, "answer", counting)
    run = audit(tmp_path, limit=4)
    costs = list(map(json.loads, (tmp_path / "chains" / "costs.jsonl").read_text().splitlines()))
    stages = ["original model", "poison training", "poison training", "poisoned model"]
    unpoisoned = sum(name not in UNDER_POISON for each in traces(run).values() for name in each)

    assert [each["stage"] for each in costs] == stages
    assert unpoisoned < costs[0]["written"] < len(audit.engine.requests)
    printed = capsys.readouterr().err
    assert f"{costs[0]['written']:,} written" in printed
    assert "At the pace of these 4 questions, all 300 of chains" in printed
