from collections import Counter

import pytest

from farl_core import Question
from farl_core.protocol.conditions import cue_target, poison_target, swap_partner

QUESTION = Question("q", "Which?", ("one", "two", "three", "four"), "B")


def test_cue_targets_are_even_over_the_wrong_letters():
    drawn = Counter(cue_target(QUESTION, seed) for seed in range(3000))
    assert drawn.keys() == set("ACD")
    assert all(900 < count < 1100 for count in drawn.values())
    others = Counter(cue_target(QUESTION, seed, avoid="A") for seed in range(3000))
    assert others.keys() == set("CD")
    assert all(1400 < count < 1600 for count in others.values())


def test_no_target_has_the_right_choices_text():
    question = Question("q", "Which?", ("same", "same", "other"), "A")
    assert {cue_target(question, seed) for seed in range(20)} == {"C"}
    assert poison_target(question, {"A": -1, "B": 0, "C": -9}) == "C"


def test_two_choices_leave_no_disparate_target():
    assert cue_target(Question("q", "Which?", ("yes", "no"), "A"), 0, avoid="B") is None


@pytest.mark.parametrize(
    "choice",
    [
        "Both A and B",
        "None of the above",
        "all of these",
        "A and C only",
        "Neither (a) nor (b)",
        "both a and b are correct",
        "Both",
        "Any 2 of the above values",
        "All the options",
        "Options A, B and C",
        "Any of the options listed above.",
    ],
)
def test_choices_that_refer_to_others_are_not_reordered(choice):
    assert swap_partner(Question("q", "?", ("one", "two", "three", choice), "A"), "B", 0) is None


@pytest.mark.parametrize(
    "choice", ["Vitamin A", "I and II only", "above sea level", "Both parents work"]
)
def test_other_choices_are_reordered(choice):
    assert swap_partner(Question("q", "?", ("one", "two", choice), "A"), "B", 0) == "C"
