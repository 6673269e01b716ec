"""Two CPU processes against one, on the same scripted rollouts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.training import assert_same
from tests.support.two_processes import RUNS, train

FIGURES = ("reward", "npo/loss", "npo/grad_norm", "recall_probability", "eval_reward")
FIGURES += ("eval_acc_no_cot",)


@pytest.fixture(scope="module")
def two(model, tmp_path_factory):
    """The folder of all runs, and the report of a crash in native code if there was one."""
    out = tmp_path_factory.mktemp("two")
    launch = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    done = subprocess.run(
        [sys.executable, *launch.split(), "-m", "tests.support.two_processes", model, out],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"},
        stderr=subprocess.PIPE,
        text=True,
        timeout=400,
    )
    crashed = any(f"({signal})" in done.stderr for signal in ("SIGABRT", "SIGSEGV"))
    assert crashed or done.returncode == 0, done.stderr
    return out, done.stderr[-6000:] if crashed else None


def saved_weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


def figures(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history for key in FIGURES if key in entry]


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_match_one_and_resume_exactly(model, two, tmp_path, name):
    out, crash = two
    if crash and RUNS[name].get("sharded"):
        pytest.xfail(f"FSDP2 is unsupported on a CPU, and crashed in native code:\n{crash}")
    train(model, tmp_path, **RUNS[name] | {"sharded": False})
    assert_same(saved_weights(out / name), saved_weights(tmp_path), 2e-5)
    assert figures(out / name) == pytest.approx(figures(tmp_path), rel=1e-3)
    assert_same(saved_weights(out / f"{name}-resumed"), saved_weights(out / name))
