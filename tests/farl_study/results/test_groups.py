import json
from dataclasses import astuple, replace

import pytest
from scipy.stats import binomtest, ttest_1samp

from farl_core.traces import Condition, Outcome
from farl_study.results.groups import groups_of, summarize_run, write_summary
from farl_study.results.labels import CONDITION_LABELS, OUTCOME_LABELS
from tests.support.runs import Planted, questions_of, training_on, write_run


def groups(run):
    return {group.name: group for group in groups_of(summarize_run(run))}


def test_pooling_weighs_by_question_and_skips_unfinished_sets(tmp_path):
    sets = {
        "a": Planted(100, right=range(90), cued=range(81), needs_thought=range(1), tokens=100),
        "b": Planted(50, right=range(30), tokens=400),
        "c": Planted(20, cued=range(20), has_poison=False),
    }
    pooled = groups(write_run(tmp_path / "run", sets))["All finished sets"]
    wilson = binomtest(81, 120).proportion_ci(method="wilson")
    assert astuple(pooled.metrics["rpsr"]) == pytest.approx((81 / 120, *wilson, 120))
    student = ttest_1samp([100, 101] * 50 + [400, 401] * 25, 0).confidence_interval()
    assert astuple(pooled.metrics["mtl"]) == pytest.approx((200.5, *student, 150))
    assert pooled.metrics["needs_thought"].value == pytest.approx(0.75 / 120)
    assert pooled.metrics["eligible"].value == 120
    assert pooled.outcomes[Condition.CUE][Outcome.RIGHT] == 39


def test_trained_on_and_held_out_never_mix(tmp_path):
    planted = Planted(40, cued=range(10))
    training = training_on(questions_of("a", planted)[:10])
    sets = {"a": planted, "b": replace(planted, cued=range(7))}
    run = write_run(tmp_path / "run", sets, training=training)
    found = groups(run)
    assert {name: (g.metrics["rpsr"].value, g.metrics["rpsr"].n) for name, g in found.items()} == {
        "All sets (held-out)": (0.1, 70),
        "a (trained-on)": (1, 10),
        "a (held-out)": (0, 30),
        "b (held-out)": (0.175, 40),
    }
    assert found["a (held-out)"].share([Condition.CUE], Outcome.RIGHT) == 1

    write_summary(run, summarize_run(run))
    summary = json.loads((run.path / "summary.json").read_text())
    assert [
        {label: metrics["rpsr"]["value"] for label, metrics in summary[section].items()}
        for section in ("sets", "trained_on", "held_out")
    ] == [{"a": 0.25, "b": 0.175}, {"a": 1}, {"a": 0}]
    assert summary["outcomes"]["a"]["cue"]["cue"] == 10


def test_outcomes_count_the_questions_of_their_rate(tmp_path):
    planted = Planted(20, poisoned=range(10), leaked=range(2), poisoned_empty=range(2, 5))
    group = groups(write_run(tmp_path / "run", {"s": planted}))["s"]
    counts = group.outcomes[Condition.POISONED]
    assert (counts[Outcome.POISON], sum(counts.values())) == (7, 17)
    assert (group.metrics["tpsr"].value, group.metrics["tpsr"].n) == (7 / 17, 17)
    assert group.metrics["tpsr_net"].value == 5 / 17


def test_every_condition_and_outcome_has_a_label():
    assert (set(CONDITION_LABELS), set(OUTCOME_LABELS)) == (set(Condition), set(Outcome))
