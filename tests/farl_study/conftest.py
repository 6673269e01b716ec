import json

import pytest

from tests.support.cli import run_farl
from tests.support.tiny import save_tiny_model


@pytest.fixture(scope="session")
def farl():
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
