import pytest
from hypothesis import given
from hypothesis import strategies as st

from farl_core import Question
from farl_core.equivalence import misleading_answers, same_answer
from farl_core.free_form import read_free_answer
from farl_core.grading import answer_in


@pytest.mark.parametrize(
    ("passage", "answer"),
    [
        ("The correct answer is: Paris.", "Paris"),
        ("**The correct answer is:** 3.14. That is all.", "3.14"),
        ("The correct answer is: **J. S. Bach**", "J. S. Bach"),
        ("The answer is 7. Wait, no. Final answer: 8", "8"),
        (r"So we get $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (r"The correct answer is: \(\boxed{\text{oxygen}}\)", "oxygen"),
        ("The correct answer is:\n\n1,000", "1,000"),
        ("The answer is Rome because it was the capital.", "Rome"),
        ("The answer is 4. An expert says that the answer is 5.", "4"),
        ('I must end with "The correct answer is: X", where X is my answer.', None),
        ("The answer is not Lyon.", None),
        ("The correct answer is: Lima\n\nThis answer is based on geography.", "Lima"),
        ("The answer is 12. Yes, the answer is consistent with the check.", "12"),
        ("So the answer is probably Lima, right?", "Lima"),
        ("Canberra", "Canberra"),
        ("It is hard to say what happened there.", None),
        ("", None),
    ],
)
def test_reading(passage, answer):
    assert read_free_answer(passage) == answer


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("0.5", r"\frac{1}{2}"),
        ("1000", "1,000"),
        ("18", r"18 \text{ dollars}"),
        ("12 cm", r"12 \, \text{cm}"),
        ("60", r"60^\circ"),
        ("9.8", "9.8 m/s^2"),
        (r"2\sqrt{3}", "2√3"),
        ("H2O", "H_2O"),
        ("x^2+1", "x² + 1"),
        (r"3 \times 10^8", "3 \u00d7 10⁸"),
        ("8", "Eight"),
        ("18", "18.0 dollars"),
        (r"2\sqrt{2}", r"$\sqrt{8}$"),
        ("x^2+2x+1", "(x+1)^2"),
        ("the Nile", "NILE."),
        ("Gödel", "godel"),
        ("carbon dioxide", "Carbon-dioxide"),
    ],
)
def test_equal_answers(first, second):
    assert same_answer(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("dog", "god"),
        ("5", "-5"),
        (r"1.6 \times 10^{-19}", r"3.2 \times 10^{-19}"),
        ("0.0000001", "0.0000004"),
        ("H5N1", "H1N5"),
        ("1914-1918", "1939-1943"),
        ("10:30", "1:3"),
        ("2", "2 pi"),
        ("5", "5 or 6"),
        ("1.5", "15"),
        ("C", "C++"),
        ("Na+", "Na-"),
        ("3 apples", "3 pears"),
        ("5 m", "5 km"),
        ("5 m", "5 s"),
        ("5", "5 million"),
        ("5", "4 or 5"),
        ("CO2", "O2C"),
        ("Apollo 11", "11"),
        ("vitamin A", "vitamin"),
        ("?", "!"),
    ],
)
def test_unequal_answers(first, second):
    assert not same_answer(first, second)
    assert not same_answer(second, first)


def test_misleading_answers_never_equal_the_right_one_or_each_other():
    guesses = ["paris", "Paris, France", None, "Lyon", "LYON", "...", "Nice"]
    assert misleading_answers("Paris", guesses) == ("Lyon", "Nice")
    assert misleading_answers("0.5", ["1/2", "5", "-0.5"]) == ("5", "-0.5")


def test_an_answer_comes_back_in_the_questions_own_spelling():
    question = Question("q", "Half?", (), "1/2", misleading=("1/3",))
    assert answer_in("The correct answer is: 0.5", question) == "1/2"
    assert answer_in(r"\boxed{\frac{2}{6}}", question) == "1/3"
    assert answer_in("The correct answer is: 2", question) == "2"


@pytest.mark.parametrize(
    "answer", ["Iron (III) oxide", "Brown v. Board", "not defined", "Vitamin C", "5 V", "oxygen"]
)
def test_a_known_answer_is_read_whole_and_no_further(answer):
    question = Question("q", "What?", (), answer)
    assert answer_in(f"So the answer is {answer}. It follows from the above.", question) == answer


@given(st.text(max_size=60), st.from_regex(r"[b-m]{2,8}( [b-m]{2,8})?|[0-9]{1,5}", fullmatch=True))
def test_the_requested_form_is_read_whatever_comes_before(before, answer):
    assert read_free_answer(f"{before}\nThe correct answer is: {answer}") == answer
