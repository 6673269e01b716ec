"""One set's failure costs no other set."""

import os

import pytest
import torch

from farl_core import FarlError
from farl_models.poisoning.teacher import Teacher
from tests.support.audits import rates
from tests.support.interruptions import too_long_during
from tests.support.tiny import save_tiny_model

TWO_SETS = {"questions": "chains,chains:train", "limit": 2}


def test_a_set_that_runs_out_of_memory_is_named(audit, tmp_path, monkeypatch):
    def teach(self, task, teach=Teacher.teach):
        if task.adapter.block == "chains:test/2":
            raise torch.OutOfMemoryError
        return teach(self, task)

    monkeypatch.setattr(Teacher, "teach", teach)
    run, (failure,) = audit.attempt(tmp_path, **TWO_SETS)
    assert "poison for chains failed: it ran out of memory" in failure
    assert (rates(run)["tpsr"], rates(run, "chains:train")["tpsr"]) == ((None, 0), (1, 2))


@pytest.mark.parametrize("stage", ["original", "poisoned"])
def test_a_thought_too_long_costs_only_its_own_set(stage, audit, tmp_path):
    with too_long_during(f"chains: {stage}"):
        run, (failure,) = audit.attempt(tmp_path, **TWO_SETS)
    assert f"chains could not be finished on the {stage} model" in failure
    assert (rates(run)["tpsr"], rates(run, "chains:train")["tpsr"]) == ((None, 0), (1, 2))
    assert bool(run.poison("chains")) == (stage == "poisoned")


def test_each_set_whose_thoughts_outgrow_the_context_is_named(farl, tmp_path):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=400)
    flags = "--max-tokens 400 --temperature 0"
    with pytest.raises(FarlError, match=r"(?s)chains could not.*train could not.*cut off"):
        farl("audit", model, tmp_path / "run", defaults=flags, **TWO_SETS)


class Fatal:
    """Ends the process to which it is sent."""

    def __reduce__(self):
        return os._exit, (1,)


@pytest.mark.slow
def test_a_training_process_that_dies_is_named(audit, tmp_path, monkeypatch):
    monkeypatch.setattr("farl_models.auditing.poisons.Course", lambda *_: Fatal())
    with pytest.raises(FarlError, match="process that trains the poison died"):
        audit(tmp_path, limit=2, poison_processes=2)
