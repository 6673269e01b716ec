"""Rates and means with their 95% intervals. SciPy is slow to import, so that waits for a call.

Each estimator takes `worth`: how many independent values would be as precise as those given.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pstdev

Z = NormalDist().inv_cdf(0.975)
# One pair of blocks says too little about how adapters differ, so its interval is for those two.
ENOUGH_BLOCKS = 4


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval over `n` questions. Over none, all three are None, never 0."""

    value: float | None
    low: float | None
    high: float | None
    n: int


UNDEFINED = Estimate(None, None, None, 0)


def effective_size(
    values: Sequence[float], questions: Sequence[Hashable], blocks: Sequence[Hashable]
) -> float:
    """The `worth` of values of which some share a question, or a block's adapter.

    It is their number over the design effect. For blocks it shrinks further, because few clusters
    give an uncertain variance. `blocks` is empty where no adapter bears on the values.
    """
    from scipy.stats import t

    mean, n = fmean(values), len(values)
    spread = math.fsum((value - mean) ** 2 for value in values)

    def clustered_by(keys: Sequence[Hashable]) -> list[list[float]]:
        deviations = defaultdict(list)
        for key, value in zip(keys, values, strict=bool(keys)):
            deviations[key].append(value - mean)
        return list(deviations.values())

    def over_design_effect(clusters: list[list[float]]) -> float:
        between = math.fsum(math.fsum(each) ** 2 for each in clusters)
        return n * spread / between if between > 1e-12 else math.inf

    worth = float(n)
    if len(copies := clustered_by(questions)) < n:
        # Kish's number, which holds if a question's values always agree.
        least = n**2 / sum(len(each) ** 2 for each in copies)
        worth = max(least, min(over_design_effect(copies), n)) if spread > 1e-12 else least
    if (count := len(adapters := clustered_by(blocks))) >= ENOUGH_BLOCKS:
        few = (count - 1) / count * (Z / float(t.ppf(0.975, count - 1))) ** 2
        worth = min(worth, over_design_effect(adapters) * few)
    return worth


def rate(hits: Sequence[float], worth: float | None = None) -> Estimate:
    """The mean of values from 0 to 1, with Wilson's interval.

    Values in between vary less than noughts and ones do, and their sum is rounded outwards, so
    for them it errs on the wide side.
    """
    if not hits:
        return UNDEFINED
    total, n = math.fsum(hits), len(hits)

    def lower_bound(share: float, size: float) -> float:
        reach = Z * math.sqrt(size * share * (1 - share) + Z**2 / 4)
        return (size * share + Z**2 / 2 - reach) / (size + Z**2) if share else 0.0

    low = lower_bound(math.floor(total) / n, worth or n)
    high = 1 - lower_bound(1 - math.ceil(total) / n, worth or n)
    return Estimate(total / n, low, high, n)


def net_rate(differences: Sequence[float], worth: float | None = None) -> Estimate:
    """The mean of paired differences of 1, 0 and -1, with Tango's score interval.

    Wald's interval shrinks to a point when no pair disagrees, and can leave [-1, 1].
    """
    if not differences:
        return UNDEFINED
    n, size = len(differences), worth or len(differences)
    gained, lost = (differences.count(each) * size / n for each in (1, -1))
    low, high = (_score_bound(gained, lost, size, towards) for towards in (-1, 1))
    return Estimate(fmean(differences), low, high, n)


def _score_bound(gained: float, lost: float, n: float, towards: float) -> float:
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


def mean(values: Sequence[float], worth: float | None = None) -> Estimate:
    """The mean, with Student's interval. A single value has no interval."""
    from scipy.stats import t

    if not values:
        return UNDEFINED
    value, n = fmean(values), len(values)
    if (size := worth or n) < 2:
        return Estimate(value, None, None, n)
    reach = float(t.ppf(0.975, size - 1)) * standard_error(values, size)
    return Estimate(value, value - reach, value + reach, n)


def standard_error(values: Sequence[float], worth: float) -> float:
    """That of the mean. NaN for a single value."""
    return pstdev(values) / math.sqrt(worth - 1) if worth > 1 else math.nan


def count(hits: Sequence[float], worth: float | None = None) -> Estimate:
    """How many ones there are. It is exact."""
    total = int(sum(hits))
    return Estimate(total, total, total, len(hits))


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


def questions_for(precision: float) -> int:
    """How many questions keep Wilson's half-width within `precision`, whatever the rate."""
    return math.ceil(Z**2 * (0.25 / precision**2 - 1))
