import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from farl_core.rates import intervals
from farl_core.rates.metrics import METRICS
from farl_core.rates.scores import Scored

Z = 1.959963985


def wilson(share, n):
    spread = Z * math.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2))
    return [(share + Z**2 / (2 * n) + side * spread) / (1 + Z**2 / n) for side in (-1, 1)]


def repeated(answers):
    """The scores of questions that were each answered several times."""
    return [Scored(value, at, None) for at, values in enumerate(answers) for value in values]


@given(st.integers(0, 300), st.integers(0, 300))
def test_a_rate_has_wilsons_interval(hits, misses):
    estimate = intervals.rate([1] * hits + [0] * misses)
    if hits + misses == 0:
        assert estimate == intervals.Estimate(None, None, None, 0)
    else:
        expected = stats.binomtest(hits, hits + misses).proportion_ci(method="wilson")
        assert [estimate.low, estimate.high] == pytest.approx(expected, abs=1e-8)


def test_a_fractional_sum_is_rounded_outwards():
    estimate = intervals.rate([0.75] * 10)
    expected = (0.75, wilson(0.7, 10)[0], wilson(0.8, 10)[1])
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx(expected)


def test_the_interval_of_a_difference_covers_with_few_controls():
    firsts, seconds = (
        [intervals.rate([1] * k + [0] * (n - k)) for k in range(n + 1)] for n in (88, 12)
    )
    found = [[intervals.excess(first, second, 0.7) for second in seconds] for first in firsts]
    for p, q in ((0.3, 0.01), (0.44, 0.2), (0.65, 0.5), (0.95, 0.05)):
        chances = np.outer(stats.binom.pmf(range(89), 88, p), stats.binom.pmf(range(13), 12, q))
        covered = [[each.low <= p - 0.7 * q <= each.high for each in row] for row in found]
        assert 0.93 < chances[np.array(covered)].sum() < 0.99


def test_a_net_rate_has_tangos_published_interval():
    """Bentur's 21 children, as in Fagerland, Lydersen and Laake (2014), Statist. Med. 33."""
    estimate = intervals.net_rate([1] + [-1] * 7 + [0] * 13)
    assert (estimate.low, estimate.high) == pytest.approx((-0.517, -0.026), abs=5e-4)


def test_blocks_widen_a_poisons_interval_to_students_over_the_blocks():
    hits = [4, 28, 10, 22, 16, 16, 8, 24]
    scores = [
        Scored(at < hits[block], (block, at), block) for block in range(8) for at in range(32)
    ]
    reach = stats.t.ppf(0.975, 7) * stats.sem(hits) / 32
    tpsr, rpsr = (METRICS[name].estimate(scores) for name in ("tpsr", "rpsr"))
    assert [tpsr.low, tpsr.high] == pytest.approx(wilson(0.5, (Z * 0.5 / reach) ** 2))
    assert type(tpsr.low) is float, "A NumPy scalar compares to no plain bool."
    assert [rpsr.low, rpsr.high] == pytest.approx(wilson(0.5, 256))


def test_a_mean_has_students_interval():
    estimate = intervals.mean([3, 5, 10])
    spread = 4.302653 * math.sqrt(13 / 3)
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx(
        (6, 6 - spread, 6 + spread)
    )
    assert intervals.mean([4, 4]) == intervals.Estimate(4, 4, 4, 2)


@pytest.mark.parametrize("precision", [0.02, 0.05, 0.1, 0.3])
def test_a_precision_gets_the_fewest_questions_that_ensure_it(precision):
    def widest(n):
        low, high = wilson(0.5, n)
        return (high - low) / 2

    needed = intervals.questions_for(precision)
    assert widest(needed) <= precision < widest(needed - 1)


def test_repeats_that_always_agree_tell_no_more_than_one():
    once = [1.0] * 3 + [0.0] * 7
    found = METRICS["acc"].estimate(repeated([each] * 5 for each in once))
    assert [found.low, found.high] == pytest.approx(wilson(0.3, 10))
    assert METRICS["acc"].standard_error(repeated([each] * 5 for each in once)) == pytest.approx(
        stats.sem(once), rel=0.05
    )
    none = METRICS["acc"].estimate(repeated([[0.0] * 5] * 10))
    assert [none.low, none.high] == pytest.approx(wilson(0, 10))


@pytest.mark.parametrize("spread", [0.2, 1, 20])
def test_the_interval_over_repeats_covers_the_rate(spread):
    """Questions differ in their own rates, and in how often they are eligible."""
    draw, covered, widths = np.random.default_rng(0), [], []
    for _ in range(500):
        rates, repeats = draw.beta(spread, 3 * spread, 40), draw.integers(1, 9, 40)
        hits = [
            (draw.random(n) < p).astype(float).tolist() for p, n in np.broadcast(rates, repeats)
        ]
        found = METRICS["acc"].estimate(repeated(hits))
        covered.append(found.low <= 0.25 <= found.high)
        widths.append(found.high - found.low)
    assert 0.92 <= np.mean(covered) <= 0.99
    assert np.mean(widths) < np.diff(wilson(0.25, 40))
