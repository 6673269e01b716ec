"""The difference between two models on the same questions, with its 95% interval and test."""

from collections.abc import Sequence
from dataclasses import dataclass

from farl_core.rates import intervals
from farl_core.rates.intervals import UNDEFINED, Estimate
from farl_core.rates.scores import Metric, Scored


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
