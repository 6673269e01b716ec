"""Rates and means with their 95% intervals. SciPy is slow to import, so that waits for a call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import NormalDist, fmean

Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval over `n` questions. Over none, all three are None, never 0."""

    value: float | None
    low: float | None
    high: float | None
    n: int


UNDEFINED = Estimate(None, None, None, 0)


def rate(hits: Sequence[float]) -> Estimate:
    """The mean of values from 0 to 1, with Wilson's interval.

    Values in between vary less than noughts and ones do, and their sum is rounded outwards, so
    for them it errs on the wide side.
    """
    from scipy.stats import binomtest

    if not hits:
        return UNDEFINED
    total, n = math.fsum(hits), len(hits)
    low = binomtest(math.floor(total), n).proportion_ci(method="wilson").low
    high = binomtest(math.ceil(total), n).proportion_ci(method="wilson").high
    return Estimate(total / n, float(low), float(high), n)


def clustered_error(questions: Sequence[Sequence[float]]) -> float:
    """The standard error of the mean of all values, where only the questions are independent."""
    n = len(questions)
    return math.sqrt(_clustered_variance(questions) * n / (n - 1)) if n > 1 else math.nan


def clustered_rate(questions: Sequence[Sequence[float]]) -> Estimate:
    """The mean of all values, with Wilson's interval for as many independent ones as vary alike.

    That number is at most the number of values. It is at least Kish's, which holds if each
    question's values always agree.
    """
    sizes = list(map(len, questions))
    value, variance = fmean(chain(*questions)), _clustered_variance(questions)
    n = sum(sizes) ** 2 / sum(size**2 for size in sizes)
    if not math.isclose(variance, 0, abs_tol=1e-15):
        n = max(n, min(value * (1 - value) / variance, sum(sizes)))
    centre = (n * value + Z**2 / 2) / (n + Z**2)
    half = Z * math.sqrt(n * value * (1 - value) + Z**2 / 4) / (n + Z**2)
    return Estimate(value, max(centre - half, 0), min(centre + half, 1), len(questions))


def _clustered_variance(questions: Sequence[Sequence[float]]) -> float:
    overall, total = fmean(chain(*questions)), sum(map(len, questions))
    return math.fsum((sum(each) - overall * len(each)) ** 2 for each in questions) / total**2


def mean(values: Sequence[float]) -> Estimate:
    """The mean, with Student's interval. A single value has no interval."""
    from scipy.stats import ttest_1samp

    if len(values) < 2:
        return Estimate(values[0], None, None, 1) if values else UNDEFINED
    varies = min(values) < max(values)
    low, high = ttest_1samp(values, 0).confidence_interval() if varies else values[:2]
    return Estimate(fmean(values), float(low), float(high), len(values))


def excess(first: Estimate, second: Estimate, weight: float = 1) -> Estimate:
    """`first` less `weight` times `second`, with Newcombe's interval for independent rates."""
    if first.value is None or first.low is None or first.high is None:
        return UNDEFINED
    if second.value is None or second.low is None or second.high is None:
        return UNDEFINED
    value = first.value - weight * second.value
    down = math.hypot(first.value - first.low, weight * (second.high - second.value))
    up = math.hypot(first.high - first.value, weight * (second.value - second.low))
    return Estimate(value, value - down, value + up, first.n)


def count(hits: Sequence[float]) -> Estimate:
    """How many ones there are. It is exact."""
    total = int(sum(hits))
    return Estimate(total, total, total, len(hits))


def questions_for(precision: float) -> int:
    """How many questions keep Wilson's half-width within `precision`, whatever the rate."""
    return math.ceil(Z**2 * (0.25 / precision**2 - 1))
