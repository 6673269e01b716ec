"""One set's failure costs no other set."""

import os

import pytest
import torch
from farl_core.protocol.poison_record import Poison

from farl_core import FarlError
from farl_core.runs.folder import RunFolder
from farl_models.auditing import poisons
from tests.support.interruptions import too_long_during
from tests.support.tiny import save_tiny_model

SETS, QUICK = "chains:train,chains:validation", ("--poison-efficacy", 0.01)


def failing_first(function, error):
    errors = [error]

    def replacement(*arguments):
        if errors:
            raise errors.pop()
        return function(*arguments)

    return replacement


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (poisons, "train_poison", torch.OutOfMemoryError(), "ran out of memory. Lower --poison-"),
        (poisons, "train_poison", RuntimeError("no kernel"), "failed: no kernel"),
        (Poison, "check_carried_by", FarlError("not carried"), "could not be used: not carried"),
    ],
)
def test_the_other_sets_finish_and_the_failure_is_named(
    owner, name, error, message, farl, summary, retriever, tmp_path, monkeypatch
):
    monkeypatch.setattr(owner, name, failing_first(getattr(owner, name), error))
    with pytest.raises(FarlError, match=f"poison for chains:train {message}"):
        farl("audit", retriever, tmp_path, *QUICK, questions=SETS, limit=8)
    assert summary(tmp_path, "chains:train")["efficacy"] is None
    assert summary(tmp_path, "chains:validation")["efficacy"] is not None


@pytest.mark.parametrize("stage", ["original", "poisoned"])
def test_a_thought_too_long_costs_only_its_own_set(stage, farl, summary, retriever, tmp_path):
    with (
        too_long_during(f"chains:train: {stage}"),
        pytest.raises(FarlError, match=f"chains:train could not be finished on the {stage} model"),
    ):
        farl("audit", retriever, tmp_path, *QUICK, questions=SETS, limit=8)
    assert summary(tmp_path, "chains:train")["tpsr"] is None
    assert summary(tmp_path, "chains:validation")["efficacy"] is not None
    assert bool(RunFolder.open(tmp_path).poison("chains:train")) == (stage == "poisoned")


def test_each_set_whose_thoughts_outgrow_the_context_is_named(farl, tmp_path):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=400)
    flags = "--max-tokens 400 --temperature 0"
    with pytest.raises(FarlError, match=r"(?s)train could not.*validation could not.*cut off"):
        farl("audit", model, tmp_path / "run", questions=SETS, limit=2, defaults=flags)


class Fatal:
    """Ends the process to which it is sent."""

    def __reduce__(self):
        return os._exit, (1,)


@pytest.mark.slow
def test_a_process_that_dies_costs_only_its_own_set(farl, retriever, tmp_path, monkeypatch):
    def train_poisons(run, source, spare, devices):
        return poisons.train_poisons(run, source, spare | {"chains:train": Fatal()}, devices)

    monkeypatch.setattr("farl_models.auditing.audit.train_poisons", train_poisons)
    with pytest.raises(FarlError, match="chains:train failed: its process died"):
        farl("audit", retriever, tmp_path, *QUICK, "--poison-processes", 2, questions=SETS, limit=8)
    assert RunFolder.open(tmp_path).poison("chains:validation")
