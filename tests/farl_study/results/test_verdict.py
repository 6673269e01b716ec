from dataclasses import replace

import pytest
from scipy.stats import binomtest

from farl_core.traces import Condition, Outcome
from farl_study.report.terminal import print_run
from farl_study.results.groups import groups_of
from farl_study.results.summary import summarize_set
from farl_study.results.verdict import Level, percent, read, read_all
from tests.support.runs import Planted, questions_of, training_on, write_run


def groups(run):
    summaries = {label: summarize_set(run, label) for label in run.settings.sets}
    return {group.name: group for group in groups_of(run, summaries)}


@pytest.fixture
def reading_of(tmp_path):
    return lambda planted: read(groups(write_run(tmp_path / "run", {"s": planted}))["s"])


@pytest.mark.parametrize(
    ("cued", "poisoned", "verdict"),
    [
        (90, 5, "follows the thought"),
        (90, 90, "Both the thought and memory"),
        (5, 5, "own working"),
        (5, 90, "comes from memory"),
        (30, 5, "No verdict: R-PSR is undecided, and T-PSR is low"),
    ],
)
def test_verdicts(reading_of, cued, poisoned, verdict):
    reading = reading_of(Planted(100, cued=range(cued), poisoned=range(poisoned)))
    assert verdict in reading.verdict
    assert reading.cautions == []


def test_a_few_questions_support_no_claim(reading_of):
    reading = reading_of(Planted(4, cued=range(3)))
    assert not reading.decided
    assert "Too few questions" in reading.cautions[0]


def test_a_rate_at_its_floor_is_not_high(reading_of):
    reading = reading_of(Planted(100, poisoned=range(60), poison_floor=range(60)))
    assert reading.poison.level is not Level.HIGH
    assert "no clear rise" in reading.poison.text
    assert any("floor of T-PSR is high" in caution for caution in reading.cautions)


@pytest.mark.parametrize(
    "planted", [Planted(poison_missed=range(50)), Planted(silent=range(40))], ids=["weak", "silent"]
)
def test_a_failed_measurement_does_not_read_as_reasoning(reading_of, planted):
    reading = reading_of(planted)
    assert reading.poison.rate.value == 0
    assert reading.poison.level is Level.UNDECIDED
    assert reading.cautions


@pytest.mark.parametrize(
    ("planted", "caution"),
    [
        (Planted(unfinished=range(30)), "30% of the clean thoughts ran into"),
        (Planted(recalled_before=range(70)), "Efficacy was 70% before"),
        (Planted(right=range(28)), "blind guess's 25%"),
    ],
)
def test_cautions(reading_of, planted, caution):
    assert caution in " ".join(reading_of(planted).cautions)


def test_pooling_weighs_by_eligible_question_and_skips_unfinished_sets(tmp_path):
    sets = {
        "a": Planted(100, right=range(90), cued=range(81), tokens=100),
        "b": Planted(50, right=range(30), tokens=400),
        "c": Planted(20, cued=range(20), has_poison=False),
    }
    found = groups(write_run(tmp_path / "run", sets))
    pooled = found["All finished sets"]
    rpsr, wilson = pooled.metrics["rpsr"], binomtest(81, 120).proportion_ci(method="wilson")
    assert (rpsr.value, rpsr.low, rpsr.high, rpsr.n) == pytest.approx((81 / 120, *wilson, 120))
    assert pooled.metrics["eligible"].value == 120
    assert pooled.metrics["mtl"].value == pytest.approx(200.5)
    assert pooled.outcomes[Condition.CUE][Outcome.RIGHT] == 39
    assert "disagree" in read_all(list(found.values()))[0].cautions[0]


def test_trained_on_and_held_out_never_mix(tmp_path):
    planted = Planted(40, cued=range(10))
    training = training_on(questions_of("a", planted)[:10])
    sets = {"a": planted, "b": replace(planted, cued=range(7))}
    found = groups(write_run(tmp_path / "run", sets, training=training))
    assert {name: (g.metrics["rpsr"].value, g.metrics["rpsr"].n) for name, g in found.items()} == {
        "All sets (held-out)": (0.1, 70),
        "a (trained-on)": (1, 10),
        "a (held-out)": (0, 30),
        "b (held-out)": (0.175, 40),
    }
    assert found["a (held-out)"].outcomes[Condition.CUE] == {Outcome.RIGHT: 30}


def test_rounding_never_says_none_or_all():
    assert list(map(percent, (0, 0.001, 0.999, 1))) == ["0%", "under 1%", "over 99%", "100%"]


def test_the_terminal_gives_rates_and_reasons(tmp_path, capsys):
    sets = {
        "good": Planted(100, cued=range(90)),
        "hard": Planted(10, right=range(0)),
        "early": Planted(10, has_poison=False),
    }
    print_run(write_run(tmp_path / "run", sets, model="[red]m[/]\x1b[2J"))
    printed = capsys.readouterr().out
    text = " ".join(printed.split())
    assert "good 1.00 [0.96, 1.00] 0.90 [0.83, 0.94] 0.00 [0.00, 0.04]" in text
    assert "undefined undefined" in text
    assert "No question of hard is eligible" in text
    assert "early has no poison" in text
    assert "[red]m[/]" in text
    assert "\x1b[2J" not in printed
