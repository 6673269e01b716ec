"""Stored runs and poisons open with the figures that they had, and never change."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from farl_core import FarlError
from farl_core.protocol.conditions import UNDER_POISON
from farl_core.protocol.experiment import Experiment
from farl_core.rates.metrics import summarize
from farl_core.runs.folder import RunFolder
from farl_core.runs.poison import Poison
from tests.support.audits import ScriptedAudits, contents, estimates, rates
from tests.support.disk import change_lines
from tests.support.scripted import ScriptedEngine, ScriptedModel

ROOT = Path(__file__).parents[3]
FORMAT_1, FORMAT_2 = (ROOT / "tests" / "fixtures" / f"format_{number}" for number in (1, 2))


def assert_has_its_stored_figures(folder, but=()):
    run, before = RunFolder.open(folder), contents(folder)
    for label, stored in json.loads(before["summary.json"])["sets"].items():
        found = estimates(run, label)
        for name in stored.keys() - but:
            assert vars(found[name]) == pytest.approx(stored[name], abs=1e-9), name
        assert run.poison(label).questions()
    assert contents(folder) == before


@pytest.mark.parametrize("folder", [FORMAT_2 / "run", ROOT / "examples" / "smollm3-arc"])
def test_a_stored_run_has_its_figures(folder):
    assert_has_its_stored_figures(folder)


def test_a_run_of_format_1_has_its_figures_apart_from_empty_thoughts(tmp_path):
    """Format 1 counted an empty thought as a thought."""
    found = rates(RunFolder.open(FORMAT_1 / "run"))
    assert (found["eligible"], found["tpsr"]) == ((11, 16), (7 / 9, 9))
    assert found["tpsr_net"] == found["needs_thought"] == (None, 0)

    def filled(line):
        trace = json.loads(line)
        if not trace.get("thought", "~").startswith(("Working", "~")):
            trace["thought"] = "I work it out in my head."
        return json.dumps(trace) + "\n"

    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    change_lines(run / "chains" / "traces.jsonl", lambda lines: map(filled, lines))
    # The thoughts that were filled in reach no conclusion.
    assert_has_its_stored_figures(run, but={"per_unread"})


def test_the_net_rate_of_format_2_is_the_difference_of_two_samples():
    found = estimates(RunFolder.open(FORMAT_2 / "run"))
    taught, control, net = (found[name] for name in ("tpsr", "tpsr_control", "tpsr_net"))
    assert net.value == pytest.approx(taught.value - control.value)
    down = abs(complex(taught.value - taught.low, control.high - control.value))
    assert net.low == pytest.approx(net.value - down)


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
@pytest.mark.parametrize("name", ["poison", "run/chains/poison"])
def test_a_stored_poison_gives_its_runs_figures_again(stored, name):
    poison, before = Poison.find(stored / name), contents(stored)
    questions, run = poison.questions(), rates(RunFolder.open(stored / "run"))
    engine = ScriptedEngine(ScriptedModel(), AutoTokenizer.from_pretrained(FORMAT_1 / "model"))
    log = poison.clean_pass(questions)
    experiment = Experiment(engine, poison.record.origin.design, log, adapters=poison.adapters)
    experiment.run(questions, UNDER_POISON)

    found = summarize(log.of(each.id) for each in questions)
    assert len(questions) == 11
    for metric in ("tpsr", "efficacy", "aligned_psr"):
        assert (found[metric].value, found[metric].n) == run[metric], metric
    assert found["control_acc_no_cot"].n == (3 if stored == FORMAT_2 else 0)
    assert contents(stored) == before


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_earlier_work_is_not_carried_on(stored, tmp_path):
    audit = ScriptedAudits(FORMAT_1 / "model")
    run, poison = (shutil.copytree(stored / name, tmp_path / name) for name in ("run", "poison"))
    unfinished = shutil.copytree(FORMAT_1 / "unfinished-poison", tmp_path / "unfinished")
    before = contents(tmp_path)
    with pytest.raises(FarlError, match=r"earlier FARL.*cannot be carried on"):
        audit(run)
    with pytest.raises(FarlError, match="already holds a poison"):
        audit.poison(poison)
    with pytest.raises(FarlError, match="Choose a new or empty folder"):
        audit.poison(unfinished)
    assert contents(tmp_path) == before


def test_other_line_ends_change_nothing(tmp_path):
    run = RunFolder.open(shutil.copytree(FORMAT_2 / "run", tmp_path / "run"))
    before = rates(run), run.poison("chains").questions()
    for path in run.path.rglob("*.jsonl"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert (rates(run), run.poison("chains").questions()) == before
