"""The difference between two models on the same questions, with its 95% interval and test."""

from collections.abc import Sequence
from dataclasses import dataclass

from farl_core.rates import intervals
from farl_core.rates.intervals import UNDEFINED, Estimate


@dataclass(frozen=True)
class Difference:
    """The second model's value less the first's. `p` is two-sided, and None without a test."""

    estimate: Estimate
    p: float | None


def rate_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """For ones and zeros: Tango's score interval, and McNemar's exact test."""
    from scipy.stats import binomtest

    differences = [after - before for before, after in zip(first, second, strict=True)]
    if not differences:
        return Difference(UNDEFINED, None)
    gained, lost = differences.count(1), differences.count(-1)
    p = float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0
    return Difference(intervals.net_rate(differences), p)


def mean_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """Student's paired interval and test. Differences that do not vary allow no test."""
    from scipy.stats import ttest_1samp

    differences = [after - before for before, after in zip(first, second, strict=True)]
    p = float(ttest_1samp(differences, 0).pvalue) if len(set(differences)) > 1 else None
    return Difference(intervals.mean(differences), p)
