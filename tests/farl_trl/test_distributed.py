"""Two CPU processes against one, on the same scripted rollouts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.farl_trl.two_processes import RUNS, train
from tests.support.training import assert_same

FIGURES = ("reward", "npo/loss", "npo/grad_norm", "recall_probability", "eval_reward")


@pytest.fixture(scope="module")
def two(model, tmp_path_factory):
    launch = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    # FSDP2 over gloo is unsupported, and on rare runs aborts in native code. Only that is retried.
    for _ in range(2):
        out = tmp_path_factory.mktemp("two")
        done = subprocess.run(
            [sys.executable, *launch.split(), "-m", "tests.farl_trl.two_processes", model, out],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stderr=subprocess.PIPE,
            text=True,
            timeout=400,
        )
        if not any(f"({signal})" in done.stderr for signal in ("SIGABRT", "SIGSEGV")):
            break
    assert done.returncode == 0, done.stderr
    return out


def saved_weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


def figures(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history for key in FIGURES if key in entry]


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_match_one_and_resume_exactly(model, two, tmp_path, name):
    train(model, tmp_path, **RUNS[name] | {"sharded": False})
    assert_same(saved_weights(two / name), saved_weights(tmp_path), 2e-5)
    assert figures(two / name) == pytest.approx(figures(tmp_path), rel=1e-3)
    assert_same(saved_weights(two / f"{name}-resumed"), saved_weights(two / name))
