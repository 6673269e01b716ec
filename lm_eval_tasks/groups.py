"""Groups of FARL tasks, pooled over the questions that count.

lm-eval weighs each task of a group by all its questions, where a rate rests on the eligible ones,
and a task has no say in that. So importing this module wraps `Group.aggregate`. It also wraps
`Group.add`, which keeps only the last task of a name.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lm_eval.api.group import Group
from lm_eval.api.task import Task

from farl_core.errors import FarlError
from farl_core.questions import Question
from lm_eval_tasks.table import Table

_stock_aggregate, _stock_add = Group.aggregate, Group.add


def check_poolable(group: Group, name: str, table: Table) -> None:
    """Refuse a name that means one metric in this task and another elsewhere in the group."""
    if name not in (task.task_name for task in group.get_all_tasks()):
        return
    for metric in (each.metric for each in group.aggregate_metric_list or ()):
        for other, theirs in _tables(group):
            rows = table.rows.get(metric), theirs.rows.get(metric)
            if all(rows) and rows[0] != rows[1]:
                raise FarlError(
                    f"The group {group.name} pools {metric}, which means different things in "
                    f"{other} and {name}. Put them in separate groups."
                )


def _tables(group: Group) -> Iterator[tuple[str, Table]]:
    for task in group.get_all_tasks():
        if isinstance(table := getattr(task, "table", None), Table):
            yield task.task_name, table


def _aggregate(group: Group, task_metrics: dict[str, dict[str, Any]]) -> dict[str, Any]:
    # lm-eval divides by zero in pooling the errors of single questions, unless they are "N/A".
    stock = {
        task: {key: "N/A" if _is_undefined_error(key, each) else each for key, each in row.items()}
        for task, row in task_metrics.items()
    }
    result: dict[str, Any] = _stock_aggregate(group, stock)
    ours = dict(_tables(group))
    for wanted in group.aggregate_metric_list or ():
        name, key = wanted.metric, f"{wanted.metric},none"
        having = [t.task_name for t in group.get_all_tasks() if key in task_metrics[t.task_name]]
        # An unweighted mean needs no counts. A stock task shares only `acc`, over all questions.
        if not (key in result and wanted.weight_by_size and set(having) <= ours.keys()):
            continue
        rows = ours[having[0]].rows
        # A question that two tasks ask is still one question.
        by_question: defaultdict[Question, list[float]] = defaultdict(list)
        for table in ours.values():
            for question, values in table.scores(name, rows[name]).items():
                by_question[question] += values
        for figure in rows.keys() & {name, f"{name}_stderr", f"{name}_low", f"{name}_high"}:
            result[f"{figure},none"] = rows[figure].aggregate(list(by_question.values()))
        result["sample_count"][key] = len(by_question)
    return result


def _add(group: Group, item: Task | Group) -> None:
    if (keys := getattr(item, "farl_keys", None)) is not None:
        earlier = group.get(item.task_name)
        if earlier is not None and getattr(earlier, "farl_keys", None) != keys:
            raise listed_twice(item.task_name)
    _stock_add(group, item)


def listed_twice(task: str) -> FarlError:
    return FarlError(
        f"The suite holds {task} twice with different keys, and lm-eval would run only one. "
        "Give each its own name, in a file that includes it."
    )


def _is_undefined_error(key: str, value: object) -> bool:
    return "_stderr," in key and isinstance(value, float) and math.isnan(value)


Group.aggregate, Group.add = _aggregate, _add
