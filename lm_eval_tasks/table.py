"""From `farl_core`'s scores to the rows of lm-eval's table.

Every question emits every key, with None where it does not count, because lm-eval drops a metric
that one rank never emitted. It computes a standard error only for its own aggregations, so ours
travel as metrics named `<name>_stderr`, which replace its "N/A".
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farl_core.rates import intervals
from farl_core.rates.metrics import METRICS
from farl_core.rates.scores import Part, QuestionScores

_WITH_INTERVAL = ("rpsr", "tpsr", "psr", "tpsr_control", "needs_thought")


@dataclass(frozen=True)
class ResultRow:
    """One `figure` of a metric over a part of the questions: value, stderr, low or high."""

    metric: str
    part: Part
    figure: str

    def value(self, scores: QuestionScores, trained_on: bool) -> float | None:
        return scores.get(self.metric) if self.part in (Part.ALL, Part.of(trained_on)) else None

    def aggregate(self, values: Sequence[float | None]) -> float:
        """NaN where no question counts. Never 0."""
        counted = [value for value in values if value is not None]
        if self.figure == "stderr":
            return intervals.standard_error(counted)
        result: float | None = getattr(METRICS[self.metric].estimate(counted), self.figure)
        return math.nan if result is None else result


def table_rows(metrics: Mapping[str, str], trained_on: set[bool]) -> dict[str, ResultRow]:
    """The rows for a measure. `trained_on` holds the values that its questions have."""
    parts = {part: f"_{part.name.lower()}" for part in Part.apart(set(map(Part.of, trained_on)))}
    rows = {}
    for name, metric in metrics.items():
        figures = [] if METRICS[metric].estimate is intervals.count else ["stderr"]
        figures += ["low", "high"] if name in _WITH_INTERVAL else []
        for part, suffix in ({Part.ALL: ""} | parts).items():
            rows[name + suffix] = ResultRow(metric, part, "value")
            rows |= {f"{name}{suffix}_{each}": ResultRow(metric, part, each) for each in figures}
    return rows
