import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

_REAL_DATA = Path(os.environ.get("FARL_DATA_DIR") or Path(__file__).parents[2] / "shared" / "data")


@pytest.fixture
def real_data(monkeypatch):
    """Serves MMLU and ARC from a mirror, or skips the test."""
    if not (_REAL_DATA / "cais" / "mmlu").is_dir():
        pytest.skip("Set FARL_DATA_DIR to a mirror of cais/mmlu and allenai/ai2_arc.")
    monkeypatch.setenv("FARL_DATA_DIR", str(_REAL_DATA))


@pytest.fixture(scope="session")
def demo_model(tmp_path_factory):
    """Gives the folder of one of the demo's models, by its name. Each is trained once for all."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    shared = Path(os.environ.get("FARL_TEST_MODELS", shared))

    def trained(kind):
        from farl_study.demo.models import train_model

        with FileLock(shared / f"{kind}.lock"):
            if not (shared / kind).exists():
                train_model(kind, shared / f"{kind}.partial").rename(shared / kind)
        return shared / kind

    return trained
