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
    with pytest.raises(ImportError, match=rf"{owner.__name__}\.{name}"):
        runpy.run_path(upstream.__file__)


def test_no_other_file_uses_a_private_name_of_the_trainers():
    private = {name for name in dir(GRPOTrainer) if re.match(r"_[a-z]", name)} | {"_metrics"}
    checked = set(" ".join(upstream._NEEDED.values()).split())
    for file in Path(upstream.__file__).parent.glob("*.py"):
        used = private & set(re.findall(r"\w+", file.read_text(encoding="utf-8")))
        assert used <= (checked if file.name == "upstream.py" else set()), file
