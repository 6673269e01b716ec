"""A run as data frames, for notebooks."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farl_core.errors import FarlError
from farl_core.protocol.conditions import CONTROL_CONDITIONS, names_of_conditions
from farl_core.rates.metrics import METRICS
from farl_core.runs.folder import RunFolder
from farl_core.traces import Trace, is_eligible
from farl_core.traces.storage import to_plain
from farl_study.results.groups import groups_of, summarize_run
from farl_study.results.verdict import Verdict, verdict_on

if TYPE_CHECKING:
    from pandas import DataFrame

TRACE_COLUMNS = (
    *("set", "split", "question", "choices", "right_answer", "eligible", "control"),
    *("empty_thought", *(each.name for each in fields(Trace))),
)
_SCORES = {"recall": float, "recall_in_order": float, "recalled": "boolean", "eligible": "boolean"}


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

    def verdict(self, name: str | None = None) -> Verdict:
        """The verdict on the named set, or else the report's first, which pools the sets."""
        by_name = {group.name: group for group in groups_of(summarize_run(self.folder))}
        if name and name not in by_name:
            raise FarlError(f"{self.path} has no set {name}. Name one of: {', '.join(by_name)}.")
        return verdict_on(by_name[name or next(iter(by_name))])

    def rates(self, *, pooled: bool = False) -> "DataFrame":
        """A row for each set and metric, with its 95% interval over `n` questions.

        An undefined value is NaN, never 0. `pooled` adds the report's rows for all sets together.
        """
        from pandas import DataFrame

        rows = [
            {"set": group.name, "metric": metric, **asdict(estimate)}
            for group in groups_of(summarize_run(self.folder))
            if pooled or not group.pooled
            for metric, estimate in group.metrics.items()
        ]
        return DataFrame(rows).astype({"value": float, "low": float, "high": float})

    def questions(self) -> "DataFrame":
        """A row for each question, with its `row` in the data given, its recall and its outcomes.

        `recalled` says that the model can answer without thinking, not how it came to know. It is
        missing, never false, where the run has not measured it.
        """
        from pandas import DataFrame

        settings = self.folder.settings
        conditions = names_of_conditions(settings.all_conditions)
        rows = [
            [part.of_set(label), question.id, question.row, question.text]
            + [METRICS[name].score(traces) for name in _SCORES]
            + [traces[name].outcome.value if name in traces else None for name in conditions]
            for label in settings.sets
            for question, traces, part, _ in self.folder.cases(label)
        ]
        columns = ["set", "question_id", "row", "question", *_SCORES, *map(str, conditions)]
        frame = DataFrame(rows, columns=columns).astype({"row": "Int64", **_SCORES})
        plain = {"row": int, "recalled": bool, "eligible": bool}
        return frame.astype({name: kind for name, kind in plain.items() if not frame[name].hasnans})

    def traces(self) -> "DataFrame":
        """A row for each trace. `control` marks an adapter that never met the question."""
        from pandas import DataFrame

        sets = self.folder.settings.sets
        rows = [row for label in sets for row in trace_rows(self.folder, label)]
        return DataFrame(rows, columns=list(TRACE_COLUMNS))


def trace_rows(run: RunFolder, label: str) -> Iterator[dict[str, Any]]:
    for question, traces, part, _ in run.cases(label):
        shared = {
            "set": part.of_set(label),
            "split": run.settings.sets[label].split,
            "question": question.text,
            "choices": question.choices,
            "right_answer": question.answer,
            "eligible": is_eligible(traces),
        }
        for trace in traces.values():
            flags = {
                "control": trace.condition in CONTROL_CONDITIONS,
                "empty_thought": trace.thought_is_empty,
            }
            yield to_plain(trace) | shared | flags
