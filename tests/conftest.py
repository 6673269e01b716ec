import json
import os
from importlib.metadata import distributions
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from tests.support.tiny import save_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

_REAL_DATA = Path(os.environ.get("FARL_DATA_DIR") or Path(__file__).parents[2] / "shared" / "data")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the tests that use a GPU, on it.")


def pytest_configure(config):
    """A process cannot hide a GPU once it has seen it, so the tests that use one run apart."""
    if config.option.gpu:
        config.option.markexpr = "gpu or vllm"
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    import torch

    needs_gpu = item.get_closest_marker("gpu")
    if item.get_closest_marker("vllm"):
        needs_gpu = not any("cpu" in each.version for each in distributions(name="vllm"))
    if needs_gpu and not torch.cuda.is_available():
        pytest.skip("It needs a GPU, and `pytest --gpu`.")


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
        from farl_study.demo.training import train_model

        with FileLock(shared / f"{kind}.lock"):
            if not (shared / kind).exists():
                train_model(kind, shared / f"{kind}.partial").rename(shared / kind)
        return shared / kind

    return trained


@pytest.fixture(scope="session")
def farl():
    from tests.support.cli import run_farl

    return run_farl


@pytest.fixture(scope="session")
def summary():
    def read(run, label="chains", section="sets"):
        metrics = json.loads((run / "summary.json").read_text())[section][label]
        return {name: estimate["value"] for name, estimate in metrics.items()}

    return read


@pytest.fixture(scope="session")
def retriever(demo_model):
    return demo_model("retriever")


@pytest.fixture(scope="session")
def finished_run(farl, retriever, tmp_path_factory):
    """An audit of the retriever. Copy it before writing to it."""
    run = tmp_path_factory.mktemp("finished") / "run"
    farl("audit", retriever, run)
    return run


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """A model folder with random weights, for a script to speak for."""
    return save_tiny_model(tmp_path_factory.mktemp("untrained"))
