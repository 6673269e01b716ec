"""One set's failure costs no other set."""

import os

import pytest
import torch

from farl_core import FarlError
from farl_core.protocol.poison_record import Poison
from farl_core.runs.folder import RunFolder
from farl_models.auditing import poisons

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
