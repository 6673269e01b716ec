"""The difference between two models on the same questions, with its 95% interval and test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from farl_core.rates import intervals
from farl_core.rates.intervals import UNDEFINED, Estimate, Z


@dataclass(frozen=True)
class Difference:
    """The second model's value less the first's. `p` is two-sided, and None without a test."""

    estimate: Estimate
    p: float | None


def rate_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """For ones and zeros: Tango's score interval, and McNemar's exact test.

    Wald's interval shrinks to a point when no pair disagrees, and can leave [-1, 1]. Tango's does
    neither.
    """
    from scipy.stats import binomtest

    pairs = list(zip(first, second, strict=True))
    if not pairs:
        return Difference(UNDEFINED, None)
    gained, lost, n = pairs.count((0, 1)), pairs.count((1, 0)), len(pairs)
    low, high = (_score_bound(gained, lost, n, towards) for towards in (-1, 1))
    p = float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0
    return Difference(Estimate((gained - lost) / n, low, high, n), p)


def _score_bound(gained: int, lost: int, n: int, towards: float) -> float:
    """The farthest difference on one side that the score test does not reject."""
    inside, outside = (gained - lost) / n, towards
    for _ in range(60):  # Bisection, since the statistic can be 0/0 at either end.
        delta = (inside + outside) / 2
        # The likeliest share of lost pairs, were the difference delta, is a quadratic's root.
        b = (2 * n - gained + lost) * delta - gained - lost
        share = (math.sqrt(max(0, b * b + 8 * n * lost * delta * (1 - delta))) - b) / (4 * n)
        variance = n * (2 * share + delta * (1 - delta))
        if (gained - lost - n * delta) ** 2 <= Z**2 * variance:
            inside = delta
        else:
            outside = delta
    return inside


def mean_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """Student's paired interval and test. Differences that do not vary allow no test."""
    from scipy.stats import ttest_1samp

    differences = [after - before for before, after in zip(first, second, strict=True)]
    p = float(ttest_1samp(differences, 0).pvalue) if len(set(differences)) > 1 else None
    return Difference(intervals.mean(differences), p)
