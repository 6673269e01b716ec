import math
from itertools import product

import pytest
from scipy import optimize, stats

from farl_core.rates.intervals import UNDEFINED
from farl_core.rates.metrics import METRICS
from farl_core.rates.scores import Scored, mean_difference, rate_difference, score_difference

Z = 1.959963985


def difference(gained, lost, same):
    return rate_difference([1] * gained + [-1] * lost + [0] * same)


def test_a_small_table():
    found = difference(gained=1, lost=7, same=13)
    estimate = found.estimate
    assert (estimate.value, estimate.n) == (pytest.approx(-6 / 21), 21)
    assert (estimate.low, estimate.high) == pytest.approx((-0.517, -0.026), abs=5e-4)
    assert found.p == pytest.approx(2 * (1 + 8) / 2**8)


@pytest.mark.parametrize("n", [1, 10, 1000])
def test_full_agreement_and_full_disagreement_by_hand(n):
    same, opposite = difference(0, 0, n), difference(n, 0, 0).estimate
    reach = Z**2 / (n + Z**2)
    assert (same.estimate.low, same.estimate.high, same.p) == pytest.approx((-reach, reach, 1))
    assert (opposite.low, opposite.high) == pytest.approx((1 - 2 * reach, 1))


@pytest.mark.parametrize(("gained", "lost", "same"), [(1, 7, 13), (40, 20, 100), (2, 1, 1)])
def test_the_bounds_are_where_the_score_test_rejects(gained, lost, same):
    estimate, n = difference(gained, lost, same).estimate, gained + lost + same
    for delta, z in ((estimate.low, Z), (estimate.high, -Z)):
        share = optimize.minimize_scalar(
            lambda q, d=delta: (
                -gained * math.log(q + d) - lost * math.log(q) - same * math.log(1 - 2 * q - d)
            ),
            bounds=(max(0, -delta), (1 - delta) / 2),
            options={"xatol": 1e-10},
        ).x
        score = (gained - lost - n * delta) / math.sqrt(n * (2 * share + delta * (1 - delta)))
        assert score == pytest.approx(z, abs=1e-5)


def test_coverage_at_twelve_pairs():
    tables = [(g, lo, 12 - g - lo) for g, lo in product(range(13), repeat=2) if g + lo <= 12]
    estimates = [difference(*table).estimate for table in tables]
    for gain, loss in ((0.02, 0.02), (0.2, 0.05), (0.3, 0.3), (0.5, 0.1)):
        chances = stats.multinomial.pmf(tables, 12, [gain, loss, 1 - gain - loss])
        assert chances[[each.low <= gain - loss <= each.high for each in estimates]].sum() > 0.93


def test_means_match_scipy():
    first, second = [10, 14, 9, 20, 11], [12, 15, 14, 19, 16]
    found, truth = mean_difference([2, 1, 5, -1, 5]), stats.ttest_rel(second, first)
    assert (found.estimate.low, found.estimate.high) == pytest.approx(truth.confidence_interval())
    assert found.p == pytest.approx(truth.pvalue)


def test_too_little_for_a_test():
    assert rate_difference([]).estimate == mean_difference([]).estimate == UNDEFINED
    assert mean_difference([2]).p is None


def test_changes_that_never_vary_get_the_sign_test():
    assert mean_difference([0.75] * 10).p == pytest.approx(2 / 2**10)


def test_copies_of_a_question_count_once():
    before, after = ([Scored(value, at // 10, None) for at in range(40)] for value in (0, 1))
    assert score_difference(METRICS["rpsr"], before, after).p == pytest.approx(2 / 2**4)


def test_one_odd_adapter_is_no_difference_between_models():
    before = [Scored(0, at, f"block {at // 32}") for at in range(256)]
    after = [each._replace(value=float(each.block == "block 0")) for each in before]
    assert score_difference(METRICS["tpsr_net"], before, after).p > 0.05
    assert rate_difference([each.value for each in after]).p < 1e-6
