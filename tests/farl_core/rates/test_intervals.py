import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from farl_core.rates import intervals


@given(st.integers(0, 300), st.integers(0, 300))
def test_a_rate_has_scipys_wilson_interval(hits, misses):
    estimate = intervals.rate([1] * hits + [0] * misses)
    if hits + misses == 0:
        assert estimate == intervals.Estimate(None, None, None, 0)
    else:
        expected = stats.binomtest(hits, hits + misses).proportion_ci(method="wilson")
        assert (estimate.low, estimate.high) == pytest.approx(expected)


def test_a_mean_has_students_interval():
    estimate = intervals.mean([3, 5, 10])
    expected = stats.ttest_1samp([3, 5, 10], 0).confidence_interval()
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((6, *expected))


@pytest.mark.parametrize("precision", [0.02, 0.05, 0.1, 0.3])
def test_a_precision_gets_the_fewest_questions_that_ensure_it(precision):
    def widest(n):
        estimate = intervals.rate([0.5] * n)
        return (estimate.high - estimate.low) / 2

    needed = intervals.questions_for(precision)
    assert widest(needed) <= precision < widest(needed - 1)
