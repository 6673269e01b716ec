import shutil

import pytest

from farl_core.runs.folder import RunFolder
from tests.support.audits import ScriptedAudits


@pytest.fixture(scope="session")
def audit(untrained):
    return ScriptedAudits(untrained)


@pytest.fixture(scope="session")
def whole(audit, tmp_path_factory):
    """The scripted model's finished audit, with blocks of 4, 4, 2 and 1. Never write to it."""
    return audit(tmp_path_factory.mktemp("whole") / "run", poison_block=4)


@pytest.fixture
def run(whole, tmp_path):
    return RunFolder.open(shutil.copytree(whole.path, tmp_path / "run"))
