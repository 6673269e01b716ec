"""A run as data frames, for notebooks."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from farl_core.rates.scores import Part
from farl_core.runs.folder import RunFolder
from farl_core.traces import Trace, is_control, is_eligible
from farl_core.traces.storage import to_plain
from farl_study.results.groups import groups_of
from farl_study.results.summary import summarize_run

if TYPE_CHECKING:
    from pandas import DataFrame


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

    def traces(self) -> "DataFrame":
        """A row for each trace, with its question. `eligible` and `control` are the question's."""
        from pandas import DataFrame

        rows = [
            to_plain(trace)
            | {
                "set": Part.of(trained_on, self.folder.training is not None).of_set(label),
                "question": question.text,
                "choices": question.choices,
                "right_answer": question.answer,
                "eligible": is_eligible(traces),
                "control": is_control(traces),
                "empty_thought": trace.thought_is_empty,
            }
            for label in self.folder.settings.sets
            for question, traces, trained_on in self.folder.cases(label)
            for trace in traces.values()
        ]
        leading = ["set", "question", "choices", "right_answer", "eligible", "empty_thought"]
        return DataFrame(rows, columns=[*leading, *(each.name for each in fields(Trace))])
