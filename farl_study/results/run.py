"""A run as data frames, for notebooks."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farl_core.errors import FarlError
from farl_core.runs.folder import RunFolder
from farl_core.traces import Trace, is_control, is_eligible
from farl_core.traces.storage import to_plain
from farl_study.results.groups import groups_of
from farl_study.results.summary import summarize_run
from farl_study.results.verdict import Verdict, verdicts_on

if TYPE_CHECKING:
    from pandas import DataFrame

TRACE_COLUMNS = (
    *("set", "split", "question", "choices", "right_answer", "eligible", "empty_thought"),
    *(each.name for each in fields(Trace)),
)


@dataclass(frozen=True)
class Run:
    """An audit. Each call reads its traces anew.

    For a model that FARL trained, `set` is as in the report: `math (trained-on)` and
    `math (held-out)` are two sets, so that they cannot be mixed by mistake.
    """

    folder: RunFolder

    def __repr__(self) -> str:
        return f"<Run of {self.folder.settings.model.name} in {self.path}>"

    @property
    def path(self) -> Path:
        return self.folder.path

    def rates(self, *, pooled: bool = False) -> "DataFrame":
        """A row for each set and metric, with its 95% interval over `n` questions.

        An undefined value is NaN, never 0. `pooled` adds the report's rows for all sets together.
        """
        from pandas import DataFrame

        rows = [
            {"set": group.name, "metric": metric, **vars(estimate)}
            for group in groups_of(summarize_run(self.folder))
            if pooled or not group.pooled
            for metric, estimate in group.metrics.items()
        ]
        return DataFrame(rows).astype({"value": float, "low": float, "high": float})

    def verdict(self, name: str | None = None) -> Verdict:
        """The verdict on the named set, or else the report's first, which pools the sets."""
        found = {
            each.group.name: each for each in verdicts_on(groups_of(summarize_run(self.folder)))
        }
        if name is not None and name not in found:
            raise FarlError(f"{self.path} has no set {name}. Name one of: {', '.join(found)}.")
        return found[name or next(iter(found))]

    def traces(self) -> "DataFrame":
        """A row for each trace, with its question. `eligible` and `control` are the question's."""
        from pandas import DataFrame

        sets = self.folder.settings.sets
        rows = [row for label in sets for row in trace_rows(self.folder, label)]
        return DataFrame(rows, columns=list(TRACE_COLUMNS))


def trace_rows(run: RunFolder, label: str) -> Iterator[dict[str, Any]]:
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
