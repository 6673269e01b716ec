"""All that the tasks take from lm-eval's insides. Importing it fails if any of that has gone.

- A task never sees the model, and a request cannot depend on an earlier response. But the
  evaluator calls `getattr(lm, request.request_type)`, so `LM` gets a method for our request type.
- A task is told only its `TaskManager`'s metadata. Its groups, the model and the metadata of a
  `simple_evaluate` with a manager of its own are read from the evaluator's frames.
- lm-eval has standard errors only for its own aggregations, and weighs a group's tasks by all
  their questions, where a rate rests on the eligible ones. So its last step, `_process_results`,
  is wrapped. A call without a FARL task passes straight through.
"""

import inspect
import traceback
from collections.abc import Callable
from itertools import filterfalse
from typing import Any, NamedTuple

from lm_eval import evaluator
from lm_eval.api.group import Group
from lm_eval.api.model import LM, CachingLM
from lm_eval.api.task import ConfigurableTask, Task
from lm_eval.config.task import TaskConfig
from lm_eval.evaluator_utils import aggregate_groups
from lm_eval.filters import build_filter_ensemble
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string

from lm_eval_tasks.measures import Table, pooled_figures

REQUEST_TYPE = "farl_conditions"


def _code_using(function: Callable[..., object], *names: str) -> Any:
    code = inspect.unwrap(function).__code__
    if gone := set(names) - {*code.co_varnames, *code.co_cellvars, *code.co_names}:
        raise ImportError(
            f"lm-eval's {function.__name__} no longer uses {', '.join(sorted(gone))}, which the "
            "FARL tasks rely on. Install a release of lm-eval that FARL's requirements admit."
        )
    return code


_SIMPLE_EVALUATE = _code_using(evaluator.simple_evaluate, "model_args", "metadata", "task_manager")
_EVALUATE = _code_using(evaluator.evaluate, "lm", "eval_tasks", "groups", "_process_results")
_stock_process_results = evaluator._process_results


class Call(NamedTuple):
    """The evaluation under way. It is empty outside one."""

    lm: LM | None
    tasks: dict[str, Task]
    groups: dict[str, Group]
    model_args: dict[str, Any]
    metadata: dict[str, Any]
    manager: TaskManager | None


def current_call() -> Call:
    frames = {frame.f_code: frame for frame, _ in traceback.walk_stack(None)}
    outer = frames[_SIMPLE_EVALUATE].f_locals if _SIMPLE_EVALUATE in frames else {}
    inner = frames[_EVALUATE].f_locals if _EVALUATE in frames else {}
    lm, model_args = inner.get("lm"), outer.get("model_args") or {}
    return Call(
        lm.lm if isinstance(lm, CachingLM) else lm,
        inner.get("eval_tasks", {}),
        inner.get("groups", {}),
        simple_parse_args_string(model_args) if isinstance(model_args, str) else model_args,
        outer.get("metadata") or {},
        outer.get("task_manager"),
    )


def server_concurrency(lm: LM) -> int:
    return int(lm._concurrent * lm._batch_size)


class TabledTask(ConfigurableTask):
    """A task without a dataset, whose figures and whose groups' figures come from its `table`."""

    OUTPUT_TYPE = REQUEST_TYPE
    task_name = Task.task_name  # `ConfigurableTask.task_name` draws a global random number.
    table: Table

    def __init__(self, config: TaskConfig) -> None:
        # The inherited constructor would download a dataset.
        self._config = config
        self._filters = [build_filter_ensemble("none", [["take_first", None]])]


def _process_results(accumulated: dict[str, Any], groups: dict[str, Group], iters: int) -> Any:
    tasks = {name: each["task"] for name, each in accumulated.items()}
    tables = {name: task.table for name, task in tasks.items() if isinstance(task, TabledTask)}
    if not tables:
        return _stock_process_results(accumulated, groups, iters)
    results = _stock_process_results(accumulated, {}, iters)
    for name, table in tables.items():
        results.metrics[name] |= _with_filter_name(table.figures)
    results.groups = groups
    aggregate_groups(results)
    for group in groups.values():
        _pool(group, tables, results.metrics)
    for name, table in tables.items():
        for key in filterfalse(table.is_shown, table.figures):
            del results.metrics[name][f"{key},none"]
    return results


def _pool(group: Group, tables: dict[str, Table], metrics: dict[str, dict[str, Any]]) -> None:
    """An unweighted mean, or a metric that a stock task shares, keeps lm-eval's figure."""
    members, row = dict.fromkeys(t.task_name for t in group.get_all_tasks()), metrics[group.name]
    for wanted in group.aggregate_metric_list or ():
        key = f"{wanted.metric},none"
        having = {name for name in members if key in metrics[name]}
        if wanted.weight_by_size and having and having <= tables.keys():
            pooled = [tables[name] for name in members if name in tables]
            figures, row["sample_count"][key] = pooled_figures(pooled, wanted.metric)
            row |= _with_filter_name(figures)


def _with_filter_name(figures: dict[str, Any]) -> dict[str, Any]:
    return {f"{name},none": value for name, value in figures.items()}


evaluator._process_results = _process_results
