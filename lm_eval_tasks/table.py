"""From `farl_core`'s scores to the rows of lm-eval's table.

Every question emits every key, with None where it does not count, because lm-eval drops a metric
that one rank never emitted. It computes a standard error only for its own aggregations, so ours
travel as metrics named `<name>_stderr`, which replace its "N/A".
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from farl_core.questions import Question
from farl_core.rates import intervals
from farl_core.rates.metrics import METRICS
from farl_core.rates.scores import Part, QuestionScores

_WITH_INTERVAL = ("rpsr", "tpsr", "psr", "tpsr_control", "needs_thought")

# What a question emits: its score, or with repeats a list of those that count.
Cell: TypeAlias = float | list[float] | None


@dataclass(frozen=True)
class ResultRow:
    """One `figure` of a metric over a part of the questions: value, stderr, low or high."""

    metric: str
    part: Part
    figure: str

    def cell(self, repeats: Sequence[QuestionScores], trained_on: bool) -> Cell:
        if self.part not in (Part.ALL, Part.of(trained_on)):
            return None
        values = [scores.get(self.metric) for scores in repeats]
        return values[0] if len(values) == 1 else [each for each in values if each is not None]

    def aggregate(self, questions: Sequence[Sequence[float]]) -> float:
        """Over each question's scores. NaN where no question counts, never 0."""
        estimate = METRICS[self.metric].estimate
        if self.figure == "stderr":
            return intervals.clustered_error(questions)
        if estimate is intervals.count or all(len(each) == 1 for each in questions):
            found = estimate([max(each) for each in questions])
        elif estimate is intervals.rate:
            found = intervals.clustered_rate(questions)
        else:  # The table gives a mean no interval.
            found = estimate([value for each in questions for value in each])
        result: float | None = getattr(found, self.figure)
        return math.nan if result is None else result


@dataclass
class Table:
    """A task's rows. `questions` are in the order in which lm-eval gathers their cells."""

    rows: dict[str, ResultRow] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    counted: dict[str, dict[Question, list[float]]] = field(default_factory=dict)

    def aggregate(self, name: str, cells: Sequence[Cell]) -> float:
        """One row's figure. The scores behind it are kept for the groups."""
        self.counted[name] = {
            question: cell if isinstance(cell, list) else [cell]
            for question, cell in zip(self.questions, cells, strict=True)
            if cell is not None and cell != []
        }
        return self.rows[name].aggregate(list(self.counted[name].values()))

    def scores(self, name: str, row: ResultRow) -> dict[Question, list[float]]:
        """Those behind a group's row. A task with no trained-on question is held out as a whole."""
        if row.part is Part.HELD_OUT and all(each.part is Part.ALL for each in self.rows.values()):
            name, row = name.replace("_held_out", ""), replace(row, part=Part.ALL)
        return self.counted[name] if self.rows.get(name) == row else {}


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
