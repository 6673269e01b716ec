from math import log

import numpy as np
import pytest

from farl_study.results.mechanism import GraphMeasures, Unmeasurable
from farl_study.results.reasoning_graphs import measure_graphs, measure_path


def of(path, distances=None):
    return measure_path(path, distances or [1.0] * (len(path) - 1))


@pytest.mark.parametrize(
    ("path", "cycles"),
    [
        ([0, 1, 2], 0),
        ([0, 0, 0, 1, 1], 0),
        ([0, 1, 0], 1),
        ([0, 1, 0, 0, 2, 0], 2),
        ([0, 1, 2, 1, 0, 3, 0, 4, 0], 1),
    ],
)
def test_cycles_are_returns_to_the_first_revisited_node(path, cycles):
    assert of(path).cycles == cycles


@pytest.mark.parametrize(
    ("path", "distances", "diameter"),
    [
        ([0, 1, 2], [1, 2], 3),
        ([0, 0, 1], [9, 2], 2),
        ([0, 1, 2, 0], [1, 2, 4], 6),  # From 1 to 0, the way round that the arrows allow.
        ([0, 1, 0, 1], [5, 1, 2], 2),  # The shorter of the two edges from 0 to 1.
        ([0, 1, 2, 0, 2], [3, 3, 1, 1], 4),  # From 0 to 2 there is now a short cut.
    ],
)
def test_diameter_is_the_longest_finite_shortest_path(path, distances, diameter):
    assert of(path, distances).diameter == diameter


def test_small_world_index():
    # A triangle with a tail: k = 2, C = (1 + 1 + 1/3 + 0) / 4, L = 8 / 6.
    assert of([0, 1, 2, 0, 3]).small_world == pytest.approx((7 / 12 / (2 / 3)) / (8 / 6 / 2))
    assert of([0, 1, 2, 0]).small_world == pytest.approx(log(3) / log(2))
    assert of([0, 1, 2, 3]).small_world == 0
    assert of([0, 1, 0]).small_world is None
    assert of([4]) == GraphMeasures(steps=1, cycles=0, diameter=0, small_world=None)


@pytest.mark.parametrize("scale", [1, 50])
def test_thoughts_share_nodes_and_the_scale_of_hidden_states_does_not_count(scale):
    corners = np.array([[-3, -4], [3, -4], [3, 4], [-3, 4]], np.float32) * scale
    thoughts = [corners[[0, 1, 2, 0]], corners[[1, 2, 3, 3]]]

    (loop, line), spread = measure_graphs(thoughts, nodes=4, seed=0)

    assert spread == pytest.approx(5 * scale)
    assert (loop.cycles, loop.diameter) == (1, pytest.approx((8 + 10) / 5))
    assert (line.cycles, line.diameter) == (0, pytest.approx((8 + 6) / 5))


def test_nearly_a_node_per_step_is_refused():
    with pytest.raises(Unmeasurable, match="--nodes at most 3"):
        measure_graphs([np.eye(7, dtype=np.float32)], nodes=4, seed=0)
