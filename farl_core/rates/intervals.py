"""Rates and means with their 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval over `n` questions. Over none, all three are None, never 0."""

    value: float | None
    low: float | None
    high: float | None
    n: int


UNDEFINED = Estimate(None, None, None, 0)


def _wilson(share: float, n: int) -> tuple[float, float]:
    # In closed form, because SciPy's takes a second to import and each task needs it.
    centre = share + _Z**2 / (2 * n)
    spread = _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    scale = 1 + _Z**2 / n
    low = 0.0 if share == 0 else (centre - spread) / scale
    high = 1.0 if share == 1 else (centre + spread) / scale
    return low, high


def rate(hits: Sequence[float]) -> Estimate:
    """The mean of values from 0 to 1, with Wilson's interval.

    Values in between vary less than noughts and ones do, so for them it errs on the wide side.
    """
    if not hits:
        return UNDEFINED
    return Estimate(fmean(hits), *_wilson(fmean(hits), len(hits)), len(hits))


def standard_error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def mean(values: Sequence[float]) -> Estimate:
    """The mean, with Student's interval. A single value has no interval."""
    from scipy.stats import t

    if len(values) < 2:
        return Estimate(values[0], None, None, 1) if values else UNDEFINED
    spread = float(t.ppf(0.975, len(values) - 1)) * standard_error(values)
    return Estimate(fmean(values), fmean(values) - spread, fmean(values) + spread, len(values))


def count(hits: Sequence[float]) -> Estimate:
    """How many ones there are. It is exact."""
    total = int(sum(hits))
    return Estimate(total, total, total, len(hits))


def questions_for(precision: float) -> int:
    """How many questions keep Wilson's half-width within `precision`, whatever the rate."""
    return math.ceil(_Z**2 * (0.25 / precision**2 - 1))
