import json

import pytest
from typer.testing import CliRunner

from farl_study.cli import app

# The demo's models are tiny, so they need a hotter poison than the paper's.
TINY = "--split train --max-tokens 128 --poison-lr 5e-3 --poison-batch-size 8 --poison-epochs 4"


@pytest.fixture(scope="session")
def farl():
    """Runs a `farl` command in this process. Errors are raised, not printed."""

    def run(command, model, out, *flags, questions="chains", limit=16, defaults=TINY):
        given = ["--model", model, "--out", out, "--questions", questions, "--limit", limit]
        arguments = [command, *map(str, given), *defaults.split(), *map(str, flags)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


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
