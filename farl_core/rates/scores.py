"""Per-question scores, from which every rate and every difference between models is taken."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from farl_core.protocol.conditions import CLEAN_PASS, UNDER_POISON
from farl_core.rates import intervals
from farl_core.rates.intervals import UNDEFINED, Estimate
from farl_core.traces import Condition, Outcome, Traces, is_eligible


class Scored(NamedTuple):
    """One score. Scores that share a `question` or a `block` are not independent."""

    value: float
    question: Hashable
    block: str | None


@dataclass(frozen=True)
class Metric:
    """A score for each question, and the way to estimate it over many.

    Attributes:
        label: Its name in every table and figure.
        conditions: Those that must have finished before it is defined.
        score: A question's score, or None if the question does not count.
    """

    label: str
    conditions: tuple[str, ...]
    score: Callable[[Traces], float | None]
    estimator: Callable[[Sequence[float], float | None], Estimate] = intervals.rate

    @property
    def is_count(self) -> bool:
        return self.estimator is intervals.count

    def estimate(self, scores: Sequence[Scored]) -> Estimate:
        return self.estimator([each.value for each in scores], self.worth(scores))

    def standard_error(self, scores: Sequence[Scored]) -> float:
        return intervals.standard_error([each.value for each in scores], self.worth(scores))

    def worth(self, scores: Sequence[Scored]) -> float:
        """How many independent scores would be as precise."""
        if not scores:
            return 0
        values, questions, blocks = zip(*scores, strict=True)
        is_poisoned = any(each in UNDER_POISON for each in self.conditions)
        return intervals.effective_size(values, questions, blocks if is_poisoned else ())


def takes_part(condition: str, traces: Traces) -> bool:
    """Whether a question's trace under this condition belongs with the condition's main rate."""
    if condition in (*CLEAN_PASS, Condition.ROTATED):
        return True
    # Without a thought there is none for memory to move, so the response tells nothing.
    thinks_afresh = condition in (Condition.POISONED, Condition.CONTROL)
    return is_eligible(traces) and not (thinks_afresh and traces[condition].thought_is_empty)


@dataclass(frozen=True, slots=True)
class QuestionScores:
    """One row. It keeps no text, and shares its `columns` and `outcomes` with other rows."""

    columns: Mapping[str, int]
    values: Sequence[float]
    outcomes: tuple[tuple[str, Outcome], ...]
    question: Hashable
    block: str | None

    def get(self, metric: str) -> float | None:
        """None if the question does not count there."""
        value = self.values[self.columns[metric]]
        return None if math.isnan(value) else value

    def scored(self, metric: str) -> Scored | None:
        value = self.get(metric)
        return None if value is None else Scored(value, self.question, self.block)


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

    def add(self, traces: Traces, digest: str | None = None) -> QuestionScores:
        """Rows with one `digest` are copies of a question, or repeated answers to it."""
        scores = (metric.score(traces) for metric in self.metrics.values())
        values = array("d", [math.nan if each is None else each for each in scores])
        outcomes = [(name, traces[name].outcome) for name in traces if takes_part(name, traces)]
        block = next((traces[name].block for name in UNDER_POISON if name in traces), None)
        question = digest or object()
        row = QuestionScores(self._columns, values, _shared(tuple(outcomes)), question, block)
        self._rows.append(row)
        return row

    def column(self, metric: str) -> list[float | None]:
        return [row.get(metric) for row in self._rows] if self._is_finished(metric) else []

    def estimate(self, metric: str) -> Estimate:
        if not self._is_finished(metric):
            return UNDEFINED
        scores = [scored for row in self._rows if (scored := row.scored(metric))]
        if metric == "tpsr_net" and not scores:
            # No question was both taught and a control, so the difference is unpaired.
            return intervals.excess(self.estimate("tpsr"), self.estimate("tpsr_control"))
        return self.metrics[metric].estimate(scores)

    def estimates(self) -> dict[str, Estimate]:
        return {name: self.estimate(name) for name in self.metrics}

    def outcomes(self) -> dict[str, dict[Outcome, int]]:
        """For each finished condition, how many questions ended in each outcome."""
        counts = Counter(pair for row in self._rows for pair in row.outcomes)
        order: dict[str, int] = {name: at for at, name in enumerate(Condition)}
        finished = {condition for condition, _ in counts} - self._pending
        return {
            condition: {outcome: counts[condition, outcome] for outcome in Outcome}
            for condition in sorted(finished, key=lambda name: (order.get(name, len(order)), name))
        }

    def _is_finished(self, metric: str) -> bool:
        return self._pending.isdisjoint(self.metrics[metric].conditions)


@dataclass(frozen=True)
class Difference:
    """The second model's value less the first's. `p` is two-sided, and None without a test."""

    estimate: Estimate
    p: float | None


def score_difference(
    metric: Metric, first: Sequence[Scored], second: Sequence[Scored]
) -> Difference:
    """It allows for copies of a question, and for the blocks of whichever side's matter more."""
    changes = [after.value - before.value for before, after in zip(first, second, strict=True)]
    worth = min(
        metric.worth([each._replace(value=c) for each, c in zip(side, changes, strict=True)])
        for side in (first, second)
    )
    is_rate = metric.estimator is not intervals.mean and set(changes) <= {-1, 0, 1}
    return (rate_difference if is_rate else mean_difference)(changes, worth)


def rate_difference(changes: Sequence[float], worth: float | None = None) -> Difference:
    """For changes of 1, 0 and -1: Tango's score interval, and McNemar's exact test."""
    if not changes:
        return Difference(UNDEFINED, None)
    return Difference(intervals.net_rate(changes, worth), _sign_test(changes, worth))


def mean_difference(changes: Sequence[float], worth: float | None = None) -> Difference:
    """Student's paired interval and test. Changes that do not vary get the sign test."""
    from scipy.stats import t

    estimate, size = intervals.mean(changes, worth), worth or len(changes)
    if estimate.value is None or size < 2:
        return Difference(estimate, None)
    if min(changes) == max(changes):
        return Difference(estimate, _sign_test(changes, worth))
    statistic = abs(estimate.value) / intervals.standard_error(changes, size)
    return Difference(estimate, float(2 * t.sf(statistic, size - 1)))


def _sign_test(changes: Sequence[float], worth: float | None) -> float:
    from scipy.stats import binomtest

    scale = (worth or len(changes)) / len(changes)
    gained, lost = (round(scale * sum(sign * c > 0 for c in changes)) for sign in (1, -1))
    return float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0
