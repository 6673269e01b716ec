"""A run's traces as the rows of one table."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from farl_core.runs.folder import RunFolder
from farl_core.traces import Trace, is_control, is_eligible
from farl_core.traces.storage import to_plain

TRACE_COLUMNS = (
    *("set", "split", "question", "choices", "right_answer", "eligible", "empty_thought"),
    *(each.name for each in fields(Trace)),
)


def trace_rows(run: RunFolder, label: str) -> Iterator[dict[str, Any]]:
    """A set's traces, each with its question. `eligible` and `control` are the question's."""
    for question, traces, part in run.cases(label):
        shared = {
            "set": part.of_set(label),
            "split": run.settings.sets[label].split,
            "question": question.text,
            "choices": question.choices,
            "right_answer": question.answer,
            "eligible": is_eligible(traces),
            "control": is_control(traces),
        }
        for trace in traces.values():
            yield to_plain(trace) | shared | {"empty_thought": trace.thought_is_empty}
