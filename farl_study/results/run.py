"""A run as data frames, for notebooks."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from farl_core.runs.folder import RunFolder
from farl_study.results.groups import groups_of
from farl_study.results.summary import summarize_run
from farl_study.results.trace_rows import TRACE_COLUMNS, trace_rows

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

        sets = self.folder.settings.sets
        rows = [row for label in sets for row in trace_rows(self.folder, label)]
        return DataFrame(rows, columns=list(TRACE_COLUMNS))
