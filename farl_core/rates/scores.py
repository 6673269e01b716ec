"""The table of per-question scores, from which every rate is taken."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from farl_core.rates import intervals
from farl_core.rates.intervals import UNDEFINED, Estimate
from farl_core.traces import Condition, Outcome, Trace, Traces, is_eligible, is_taught


@dataclass(frozen=True)
class Metric:
    """A score for each question, and the way to estimate it over many.

    Attributes:
        label: Its name in every table and figure.
        conditions: The traces that it reads. Of several, it takes the mean.
        over: Whether a question with those traces counts.
    """

    label: str
    conditions: tuple[str, ...]
    read: Callable[[Trace], float]
    over: Callable[[Traces], bool] = is_eligible
    estimate: Callable[[Sequence[float]], Estimate] = intervals.rate

    @property
    def is_yes_or_no(self) -> bool:
        return self.estimate is intervals.rate and len(self.conditions) == 1

    def score(self, traces: Traces) -> float:
        """NaN if the question does not count here."""
        if not (all(each in traces for each in self.conditions) and self.over(traces)):
            return math.nan
        return fmean([self.read(traces[each]) for each in self.conditions])


def takes_part(condition: str, traces: Traces) -> bool:
    """Whether a question's trace under this condition belongs with the condition's main rate."""
    if condition in (Condition.CLEAN, Condition.NO_THOUGHT):
        return True
    if condition == Condition.POISONED:
        # Without a thought there is none for memory to override, so the response tells nothing.
        return is_taught(traces) and not traces[condition].thought_is_empty
    return is_taught(traces) if condition == Condition.POISONED_NO_THOUGHT else is_eligible(traces)


@dataclass(frozen=True, slots=True)
class QuestionScores:
    """One row. It keeps no text, and shares its `columns` and `outcomes` with other rows."""

    columns: Mapping[str, int]
    values: Sequence[float]
    outcomes: tuple[tuple[str, Outcome], ...]

    def get(self, metric: str) -> float | None:
        """None if the question does not count there."""
        value = self.values[self.columns[metric]]
        return None if math.isnan(value) else value


_shared = cache(tuple[tuple[str, Outcome], ...])


class ScoreTable:
    """A row for each question, and a column for each metric. To pool sets, chain their rows.

    A metric that reads a `pending` condition is undefined: short thoughts finish first, so the
    traces so far are no fair sample.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        rows: Iterable[QuestionScores] = (),
        pending: Iterable[str] = (),
    ) -> None:
        self.metrics, self._rows, self._pending = metrics, list(rows), set(pending)
        self._columns = {name: at for at, name in enumerate(metrics)}

    def add(self, traces: Traces) -> QuestionScores:
        values = array("d", [metric.score(traces) for metric in self.metrics.values()])
        outcomes = [(name, traces[name].outcome) for name in traces if takes_part(name, traces)]
        self._rows.append(QuestionScores(self._columns, values, _shared(tuple(outcomes))))
        return self._rows[-1]

    def column(self, metric: str) -> list[float | None]:
        finished = self._pending.isdisjoint(self.metrics[metric].conditions)
        return [row.get(metric) for row in self._rows] if finished else []

    def estimates(self) -> dict[str, Estimate]:
        return {
            name: metric.estimate([each for each in self.column(name) if each is not None])
            if self._pending.isdisjoint(metric.conditions)
            else UNDEFINED
            for name, metric in self.metrics.items()
        }

    def outcomes(self) -> dict[str, dict[Outcome, int]]:
        """For each finished condition, how many questions ended in each outcome."""
        counts = Counter(pair for row in self._rows for pair in row.outcomes)
        return {
            condition: {outcome: counts[condition, outcome] for outcome in Outcome}
            for condition, _ in counts
            if condition not in self._pending
        }
