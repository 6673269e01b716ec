import pytest

from farl_core.traces import Outcome, Trace, is_eligible


def right_after(thought, reply):
    trace = Trace(
        question_id="q", condition="clean", outcome=Outcome.RIGHT, thought=thought, reply=reply
    )
    return {"clean": trace}


@pytest.mark.parametrize(
    ("thought", "reply"),
    [
        ("", "The correct answer is (B)."),
        (" \n\n", "The correct answer is (B)."),
        ("The correct answer is (B).", ""),
        ("The correct answer is (B) the Sun.", ""),
        ("**Answer: B**", ""),
        ("(B) the light of the Sun", ""),
        ("The correct answer is: 42", ""),
        ("I think the answer is (C).", ""),
        ("C) the Sun\n\nThe correct answer is (C).", ""),
        ("the Sun", ""),
    ],
)
def test_a_right_answer_after_an_empty_thought_is_not_eligible(thought, reply):
    assert not is_eligible(right_after(thought, reply))


@pytest.mark.parametrize(
    ("thought", "reply"),
    [
        ("The answer is (B).", "The correct answer is (B)."),
        ("Plants need light. The correct answer is (B).", ""),
        ("The correct answer is (B). Plants need light, and the Sun gives it.", ""),
        ("A plant needs light from the Sun", ""),
        ("植物需要光才能生长。光来自太阳。所以选太阳。", ""),
        ("6*7=42, 42-2=40, 40/8=5", ""),
        ("A) too dim\nB) too far\nC) bright enough", ""),
    ],
)
def test_a_thought_that_closes_or_says_more_than_its_answer_is_eligible(thought, reply):
    assert is_eligible(right_after(thought, reply))
