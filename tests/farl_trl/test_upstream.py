"""The check on the private names of TRL and transformers."""

import re
import runpy
from pathlib import Path

import pytest
from transformers import Trainer
from trl import GRPOTrainer

from farl_trl import upstream


@pytest.mark.parametrize(
    ("owner", "name"), [(GRPOTrainer, "_calculate_rewards"), (Trainer, "_run_epoch")]
)
def test_importing_fails_when_a_name_has_gone(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=name):
        runpy.run_path(upstream.__file__)


def test_only_upstream_uses_the_trainers_private_names_and_it_checks_its_overrides():
    private = {name for name in dir(GRPOTrainer) if re.match(r"_[a-z]", name)} | {"_metrics"}
    overrides = private & {*vars(upstream.HookedTrainer), *vars(upstream.HookedGRPOTrainer)}
    assert overrides == set(upstream._OVERRIDDEN.split())
    for file in Path(upstream.__file__).parent.glob("*.py"):
        used = private & set(re.findall(r"\w+", file.read_text(encoding="utf-8")))
        assert not used or file.name == "upstream.py", file
