from pathlib import Path

import pytest
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import lm_eval_tasks
from farl_core.protocol.decoding import Decoding
from tests.support.scripted import write_scripted_poison

BUDGET = 120


@pytest.fixture
def evaluate():
    """`simple_evaluate` on ten questions. Indexing lm-eval's own tasks would take seconds."""

    def run(lm, tasks, metadata=None, **options):
        manager = TaskManager(
            include_path=Path(lm_eval_tasks.__file__).parent,
            include_defaults=False,
            metadata=metadata,
        )
        options = {"limit": 10, "gen_kwargs": {"max_gen_toks": BUDGET}} | options
        tasks = tasks.split(",") if isinstance(tasks, str) else tasks
        return simple_evaluate(lm, tasks=tasks, task_manager=manager, **options)

    return run


@pytest.fixture(autouse=True)
def no_environment_survey(monkeypatch):
    """lm-eval runs pip and git after each evaluation, which takes longer than the test."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)


@pytest.fixture(scope="session")
def scripted_poison(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted") / "poison"
    return str(write_scripted_poison(folder, Decoding(max_tokens=BUDGET)))
