"""Running the FARL tasks through lm-eval, in this process."""

from pathlib import Path
from unittest import mock

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import lm_eval_tasks
from tests.support.scripted import ASKED, BUDGET

POISONED_TASKS = "farl_tpsr_chains,farl_aligned_chains,farl_disparate_chains"


def evaluate(lm, tasks, metadata=None, /, include=(), **options):
    """`simple_evaluate` on the scripted questions. Indexing lm-eval's own tasks takes seconds."""
    folder = Path(lm_eval_tasks.__file__).parent
    manager = TaskManager(
        include_path=[folder, *include], include_defaults=False, metadata=metadata
    )
    options = {"limit": ASKED, "gen_kwargs": {"max_gen_toks": BUDGET}} | options
    tasks = tasks.split(",") if isinstance(tasks, str) else tasks
    # lm-eval runs pip and git after each evaluation, which takes longer than the test.
    with mock.patch("lm_eval.evaluator.add_env_info"):
        return simple_evaluate(lm, tasks=tasks, task_manager=manager, **options)


def stock_task(folder):
    """A task of lm-eval's own kind, whose responses are sampled."""
    (folder / "rows.jsonl").write_text('{"q": "One"}\n{"q": "Two"}\n')
    return {
        "task": "stock",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "q",
        "doc_to_target": "q",
        "generation_kwargs": {"do_sample": True, "temperature": 1.0, "until": ["never"]},
    }


def figures(results, task):
    """A task's column of the table, by metric."""
    rows = results["results"][task].items()
    return {key.removesuffix(",none"): value for key, value in rows if key.endswith(",none")}
