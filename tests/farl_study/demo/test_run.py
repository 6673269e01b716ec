import json
import shlex

import pytest
from typer.testing import CliRunner

from farl_core import FarlError
from farl_core.rates.intervals import UNDEFINED, rate
from farl_study.cli import app
from farl_study.demo.run import misses, run_demo


def metrics(needs_thought, rpsr, tpsr, controls=100):
    percents = {"needs_thought": needs_thought, "rpsr": rpsr, "tpsr": tpsr, "tpsr_net": tpsr}
    percents["control_acc_no_cot"] = controls
    return {name: rate([1] * hits + [0] * (100 - hits)) for name, hits in percents.items()}


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(FarlError, match="already holds something else"):
        run_demo(tmp_path, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_another_seed_is_refused(tmp_path):
    (tmp_path / "demo.json").write_text('{"format": 1, "seed": 7}')
    with pytest.raises(FarlError, match="seed was 7 and is now 8"):
        run_demo(tmp_path, 8)
    assert not (tmp_path / "models").exists()


def test_the_bounds_are_inclusive():
    assert not list(misses("reasoner", metrics(50, 90, 5)))
    assert not list(misses("retriever", metrics(15, 10, 70, 85)))
    assert not list(misses("memoriser", metrics(15, 80, 0)))


@pytest.mark.parametrize(
    ("kind", "found", "message"),
    [
        ("reasoner", metrics(70, 89, 0), "rpsr is 0.890"),
        ("reasoner", metrics(70, 100, 6), "tpsr is 0.060"),
        ("retriever", metrics(0, 11, 100), "rpsr is 0.110"),
        ("retriever", metrics(0, 0, 69), "tpsr_net is 0.690"),
        ("retriever", metrics(0, 0, 90, 84), "control_acc_no_cot is 0.840"),
        ("retriever", metrics(0, 0, 100) | {"rpsr": UNDEFINED}, "rpsr is undefined"),
        ("reasoner", metrics(49, 100, 0), "needs_thought is 0.490"),
        ("memoriser", metrics(16, 100, 0), "needs_thought is 0.160"),
        ("memoriser", metrics(0, 79, 0), "rpsr is 0.790"),
    ],
)
def test_a_rate_out_of_bounds_is_named(kind, found, message):
    (miss,) = misses(kind, found)
    assert message in miss


@pytest.mark.slow
def test_the_demo_meets_its_bounds_and_repeats_no_work(tmp_path, capsys):
    def work():
        trained = [path.stat().st_mtime_ns for path in sorted(tmp_path.rglob("*.safetensors"))]
        return trained, [path.read_bytes() for path in sorted(tmp_path.rglob("traces.jsonl"))]

    def rates(kind):
        (found,) = json.loads((tmp_path / kind / "summary.json").read_text())["sets"].values()
        return [found[metric]["value"] for metric in ("needs_thought", "rpsr", "tpsr_net")]

    run_demo(tmp_path, 0)
    assert rates("reasoner") == [
        pytest.approx(1, abs=0.5),
        pytest.approx(1, abs=0.1),
        pytest.approx(0, abs=0.05),
    ]
    assert rates("retriever") == [
        pytest.approx(0, abs=0.15),
        pytest.approx(0, abs=0.1),
        pytest.approx(1, abs=0.3),
    ]
    assert rates("memoriser")[:2] == [pytest.approx(0, abs=0.15), pytest.approx(1, abs=0.2)]
    assert (tmp_path / "calibration.png").read_bytes().startswith(b"\x89PNG")
    done, lines = work(), capsys.readouterr().out.splitlines()
    answers = [line.rpartition("? ")[2] for line in lines if line.startswith("  Does ")]
    assert answers == ["Yes.", "Yes.", "No.", "No.", "No.", "Yes.", "No.", "Yes.", "No."]

    # A run folder refuses other settings, so the printed commands are the ones that ran.
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("  farl audit ")]
    assert [CliRunner().invoke(app, command).exit_code for command in commands] == [0, 0, 0]
    run_demo(tmp_path, 0)
    assert work() == done
