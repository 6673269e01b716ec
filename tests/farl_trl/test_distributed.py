"""Two CPU processes against one, on the same scripted rollouts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.families import save_family
from tests.support.training import assert_same
from tests.support.two_processes import RUNS, train

FIGURES = ("reward", "npo/loss", "npo/grad_norm", "recall_probability", "eval_reward")
FIGURES += ("eval_acc_no_cot",)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in ("qwen3", "mistral3"):
        save_family(folder / family, family)
    return folder


@pytest.fixture(scope="module")
def two(models, tmp_path_factory):
    """The folder of all runs on two processes."""
    out = tmp_path_factory.mktemp("two")
    launch = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    done = subprocess.run(
        [sys.executable, *launch.split(), "-m", "tests.support.two_processes", models, out],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"},
        stderr=subprocess.PIPE,
        text=True,
        timeout=800,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return out


def saved_weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


def figures(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history for key in FIGURES if key in entry]


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_match_one_and_resume_exactly(models, two, tmp_path, name):
    train(models, tmp_path, **RUNS[name] | {"sharded": False})
    assert_same(saved_weights(two / name), saved_weights(tmp_path), 2e-5)
    assert figures(two / name) == pytest.approx(figures(tmp_path), rel=1e-3)
    assert_same(saved_weights(two / f"{name}-resumed"), saved_weights(two / name))
