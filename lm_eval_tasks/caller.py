"""What lm-eval knows of the call under way, and does not tell a task.

A task is given only its `TaskManager`'s metadata. Where users bring their own manager, that names
neither the model nor the `metadata` of `simple_evaluate`. So they are read from lm-eval's frames.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from lm_eval.api.group import Group
from lm_eval.api.model import LM, CachingLM
from lm_eval.api.task import Task
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string


@dataclass(frozen=True)
class Call:
    """Outside an evaluation it is empty. Tasks and groups are known once all are loaded."""

    lm: LM | None
    model_args: dict[str, Any]
    metadata: dict[str, Any]
    tasks: dict[str, Task]
    groups: dict[str, Group]
    manager: TaskManager | None


def current_call() -> Call:
    known: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__") == "lm_eval.evaluator":
            known = dict(frame.f_locals) | known
        frame = frame.f_back
    lm, model_args = known.get("lm"), known.get("model_args") or {}
    return Call(
        lm.lm if isinstance(lm, CachingLM) else lm,
        simple_parse_args_string(model_args) if isinstance(model_args, str) else model_args,
        known.get("metadata") or {},
        known.get("eval_tasks", {}),
        known.get("groups", {}),
        known.get("task_manager"),
    )
