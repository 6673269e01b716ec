"""How often the intervals of a poison's rates hold the truth, in simulated runs."""

import numpy as np
import pytest
from scipy.special import expit

from farl_core.rates.metrics import METRICS
from farl_core.rates.scores import Scored

BLOCK = 32
# The log-odds of a hit under a question's own adapter, and under its partner's.
OWN, CONTROL = 0.0, -2.0


def true_rate(log_odds, spread):
    """Over all questions, whose log-odds vary by 1, and all adapters, whose vary by `spread`."""
    points, weights = np.polynomial.hermite_e.hermegauss(40)
    return np.average(expit(log_odds + np.hypot(1, spread) * points), weights=weights)


def simulated_run(draw, blocks, spread, copies):
    """Each question's T-PSR and net T-PSR. A question's copies share its block and its answers."""
    block = np.repeat(np.arange(blocks), BLOCK // copies)
    question, (strength, leak) = draw.normal(size=len(block)), draw.normal(0, spread, (2, blocks))
    own = draw.random(len(block)) < expit(OWN + question + strength[block])
    control = draw.random(len(block)) < expit(CONTROL + question + leak[block ^ 1])
    return {
        name: list(map(Scored, values.tolist(), range(len(block)), block.tolist())) * copies
        for name, values in (("tpsr", 1.0 * own), ("tpsr_net", 1.0 * own - control))
    }


def coverage(blocks, spread, copies=1, runs=400):
    """For each metric, the share of intervals that hold the truth, and their mean width."""
    draw, own = np.random.default_rng(0), true_rate(OWN, spread)
    truth = {"tpsr": own, "tpsr_net": own - true_rate(CONTROL, spread)}
    found = {name: [] for name in truth}
    for _ in range(runs):
        for name, scores in simulated_run(draw, blocks, spread, copies).items():
            each = METRICS[name].estimate(scores)
            found[name].append((each.low <= truth[name] <= each.high, each.high - each.low))
    return {name: np.mean(found[name], axis=0) for name in truth}


@pytest.mark.parametrize(
    ("blocks", "spread", "copies"), [(2, 0, 1), (2, 0, 4), (4, 1, 1), (6, 0.5, 2), (12, 1, 1)]
)
def test_the_intervals_hold_the_truth_about_95_times_in_100(blocks, spread, copies):
    for name, (covered, _) in coverage(blocks, spread, copies).items():
        assert 0.92 <= covered <= 0.99, name
