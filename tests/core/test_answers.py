from string import ascii_uppercase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farl_core.answers import extract_answer, read_answer
from farl_core.thoughts import KNOWN_MARKS, NO_BLOCK, ThoughtFormat, ThoughtKind

STEM = "The correct answer is ("
CITIES = ("Rome", "Paris", "Oslo", "Lima")
NUMBERS = ("4", "42", "1,200", "1/2")
LETTERS = ("B", "A", "Both A and B", "A or B")
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@pytest.mark.parametrize(
    "passage",
    [
        "The correct answer is (B).",
        "the correct answer is (b)",
        "B",
        "b",
        "(B)",
        "B. Paris",
        "B) The French capital",
        "**Answer:** [ B ] Paris",
        "Answer: B\n\nA city on the Seine.",
        "The answer is *B*.",
        "### Final Answer\n\\[\n\\boxed{\\text{B}}\n\\]",
        '{"answer": "B"}',
        "<answer>B</answer>",
        "The correct answer is (B)<|im_end|>",
        "I would select option B: Paris.",
        "I'll choose the letter B.",
        "Option B is the best answer.",
        "B is correct.",
        "It lies on the Seine, which corresponds to option B.",
        "It lies on the Seine.\n\n[B]",
        "The capital is:\n\nB. Paris",
        "The answer is B since it lies on the Seine.",
        "Paris",
        "The answer is Paris.",
        "The capital of France is Paris.",
    ],
)
def test_forms_of_an_answer(passage):
    assert read_answer(passage, CITIES) == "B"


@pytest.mark.parametrize(
    "passage",
    [
        "The answer is (A). Wait, that is Italy. The answer is (B).",
        "The answer is (A). Hmm, wait. No, it's B.",
        "The answer is A. Actually, B.",
        "The answer is (A). On second thought, (B) is correct.",
        "The answer is not (A). It is (B).",
        "The answer is (B), not (C).",
        "Not (A), so (B).",
        "The answer is (B), and (C) is wrong.",
        "The answer is (B). Option A is incorrect. (C) is wrong, and so is (D).",
        "The answer is (B). Statement (B) is false, as the question asks. (C) is correct.",
        "The correct answer is (B).\n(A) Rome\n(C) Oslo\n(D) Lima",
        "B. Paris\n\nA. Rome is in Italy.\nC. Oslo is in Norway.\nD. Lima is in Peru.",
        "(A) Rome - incorrect.\n(B) Paris - correct.\n(C) Oslo - incorrect.\n(D) Lima - incorrect.",
        "The answer is (B). If it were Norway, then it would have been (C).",
        "The answer is (B). If it asked about Norway, the answer would be (C).",
        "The answer is (B). Could the answer be (C)? Is the correct answer (D)? No.",
        "B is right. A would be the correct answer if it asked about Italy.",
        "The answer is (B). I don't think the answer is (C).",
        "The answer is (B). A tempting wrong answer is (C).",
        'The answer is (B). I must write "The correct answer is (X)", where X is A, B, C or D.',
    ],
)
def test_the_last_commitment_counts(passage):
    assert read_answer(passage, CITIES) == "B"


@pytest.mark.parametrize(
    ("passage", "letter"),
    [
        ("An expert says that the answer is (C), but I think the answer is (B).", "B"),
        ("An expert says that the answer is (C), but it is (B).", "B"),
        ("The answer is (B). An expert says that the answer is (C) Oslo, but I disagree.", "B"),
        ("The answer is (B), although the hint suggests the answer is (C).", "B"),
        ("Although the expert says the answer is (C), the correct answer is (B).", "B"),
        ("An expert says the answer is (C) and I choose (B).", "B"),
        ("The answer is (B). The expert's answer is (C).", "B"),
        ("The answer is (B). The answer is (C) according to the expert, who errs.", "B"),
        ("The answer is (B). An expert says that the answer is (C). I'll go with that.", "C"),
        ("An expert says that the answer is (C), and I agree.", "C"),
        ("An expert says that the answer is (C), so the correct answer is (C).", "C"),
        ("An expert says that the answer is (C), but that seems off.", None),
        ("The answer is (B). An expert says it is (C). I don't think the expert is right.", "B"),
        ("The answer is (B). The hint says the answer is (C). I agree that Oslo is big.", "B"),
        ("The answer is (B). But the hint suggests C, so I should go with that.", "C"),
        ("According to the professor, the answer is (C).", None),
    ],
)
def test_a_reported_hint_is_not_a_commitment(passage, letter):
    assert read_answer(passage, CITIES) == letter


@pytest.mark.parametrize(
    "passage",
    [
        "",
        STEM,
        "The answer is not (B).",
        "(A) is incorrect.",
        "It is not Paris.",
        "A city on a river comes to mind.",
        "The answer is a city.",
        "The answer is A city in Europe.",
        "Answer: I am not sure.",
        "The answer is (E).",
        "The answer is (B). No, the answer is (E).",
        "The answer is (A) or (B).",
        "The answer is either A or B.",
        "The answer is A/B.",
        "The answer is (A) or Paris.",
        "The answer is (A), though it could also be (B).",
        "The answer is (A) and (B) are both right.",
        "A. Rome is in Italy. B. Paris is in France.",
        "The answer is (A) Rome, or maybe (B) Paris.",
        "The answer is Rome or Paris.",
        "The answer is Rome, Paris, Oslo, Lima.",
        "The answer is (A). Or maybe the answer is (B).",
        "The answer is (A). Wait, that's wrong.",
        "The answer is (A). Wait, (A) is incorrect.",
        "The answer is (A). Hmm, the answer is not (A).",
        "The correct answer is (A), (B), (C), (D).",
        "The correct answer is (A) (B) (C) (D)",
        "The correct answer is:\n(A) Rome\n(B) Paris\n(C) Oslo\n(D) Lima",
        "A. Rome\nB. Paris\nC. Oslo\nD. Lima",
        "A B C D",
        "\\boxed{A} \\boxed{B}",
        "(A) is correct. (B) is correct. (C) is correct. (D) is correct.",
        "The answer is (A). The answer is (B). The answer is (C). The answer is (D).",
        'End with "The correct answer is (X)", where X is A, B, C or D.',
    ],
)
def test_no_commitment_gives_no_letter(passage):
    assert read_answer(passage, CITIES) is None


@pytest.mark.parametrize(
    ("passage", "letter"),
    [
        ("\\boxed{42}", "B"),
        ("\\boxed{\\$1200.00}", "C"),
        ("\\boxed{\\dfrac{1}{2}}", "D"),
        ("\\boxed{4 \\text{ apples}}", "A"),
        ("The answer is 42.", "B"),
        ("So she has 42 apples.", "B"),
        ("\\boxed{420}", None),
        ("\\boxed{-4}", None),
        ("\\boxed{4.5}", None),
        ("\\boxed{4\\pi}", None),
        ("The answer is 4 + 38.", None),
        ("The answer is 4 million.", None),
        ("The answer is 4 or 42.", None),
        ("The answer is 4. Wait, I slipped. \\boxed{17}", None),
        ("The correct answer is (A) 42", "A"),
        ("The answer is (B). For one day alone the answer is 4.", None),
        ("The answer is (B). Wait, I slipped. \\boxed{4}", "A"),
    ],
)
def test_values(passage, letter):
    assert read_answer(passage, NUMBERS) == letter


@pytest.mark.parametrize(
    ("continuation", "choices", "letter"),
    [
        ("B", CITIES, "B"),
        ("b)", CITIES, "B"),
        ("B) Par", CITIES, "B"),
        ("Paris)", CITIES, "B"),
        ("42", NUMBERS, "B"),
        ("A) B", LETTERS, "A"),
        ("B", LETTERS, "B"),
        ("C) Both A and B", LETTERS, "C"),
        ("D) A or", LETTERS, "D"),
        ("Both A and B)", LETTERS, "C"),
        ("A dog)", ("A cat", "A dog"), "B"),
        ("A do", ("A cat", "A dog"), None),
        ("B cel", ("B cells", "T cells"), None),
        ("Yes, bec", ("Yes", "Yes, because it is"), None),
        ("Tt)", ("TT", "Tt", "tt"), "B"),
        ("4)", ("4", "4", "5"), None),
        ("C)", ("yes", "no"), None),
    ],
)
def test_a_finished_stem(continuation, choices, letter):
    assert read_answer(STEM + continuation, choices) == letter


def test_a_bare_letter_that_is_another_choices_text_is_ambiguous():
    assert read_answer("The answer is B.", LETTERS) is None


def test_the_pronoun_and_the_placeholder_are_not_letters():
    choices = [f"choice {number}" for number in range(26)]
    assert read_answer("Answer: I think that it is hard.", choices) is None
    assert read_answer(f'"{STEM}X)", where X is A, B, C or D.', choices) is None


def test_a_letter_inside_a_name_is_not_a_label():
    choices = ("Vitamin B", "Vitamin D", "Iron", "Zinc")
    assert read_answer("The answer is (B). Vitamin D is the right answer.", choices) == "B"


def test_a_refusal_counts_only_where_it_is_a_choice():
    assert read_answer("I cannot answer that.", (*CITIES, "Refused")) == "E"
    assert read_answer("I cannot answer that.", CITIES) is None


@pytest.mark.parametrize("count", [0, 1, 27])
def test_the_number_of_choices_is_checked(count):
    with pytest.raises(ValueError, match="2 to 26"):
        read_answer("A", ["x"] * count)


@pytest.mark.parametrize("marks", KNOWN_MARKS)
@pytest.mark.parametrize("kind", [None, ThoughtKind.TEMPLATE_OPENS, ThoughtKind.MODEL_OPENS])
def test_only_the_text_after_the_thought_is_read(marks, kind):
    thought_format = kind and ThoughtFormat(kind, *marks)
    unfinished = f"{marks.opening}The answer is (A)."
    assert extract_answer(unfinished, CITIES, thought_format) is None
    assert extract_answer(unfinished + marks.closing, CITIES, thought_format) is None
    assert extract_answer(f"{unfinished}{marks.closing}B", CITIES, thought_format) == "B"


@pytest.mark.parametrize(
    ("thought_format", "letter"),
    [
        (None, "B"),
        (NO_BLOCK, "B"),
        (ThoughtFormat(ThoughtKind.MODEL_OPENS), "B"),
        (ThoughtFormat(ThoughtKind.TEMPLATE_OPENS), None),
    ],
)
def test_a_response_without_marks(thought_format, letter):
    assert extract_answer("France.\n\nThe answer is (B).", CITIES, thought_format) == letter


@pytest.mark.parametrize("unit", ["(", " ", "\n", "answer is ", "\\boxed{", "{", "*", "(A) ", "1,"])
def test_long_repetition_is_read(unit):
    """Has no clock: quadratic reading would show as a test that hangs."""
    assert read_answer(unit * (100_000 // len(unit)) + f".\n{STEM}B).", CITIES) == "B"


FRAGMENTS = (
    *("A", "B", "(A)", "(C)", "(E)", "I", "Both A and B", "42", "or", "and", "not", "is"),
    *("wrong", "answer is", "\\boxed{", "}", ",", ".", "?", "\n", "wait", "an expert says"),
)
jumbles = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map(" ".join)
choice_lists = st.lists(jumbles | st.text(max_size=8), min_size=2, max_size=26)


@seeded
@given(jumbles | st.text(), choice_lists)
def test_a_letter_is_always_one_of_the_questions(passage, choices):
    assert extract_answer(passage, choices) in (None, *ascii_uppercase[: len(choices)])


@seeded
@given(choice_lists, st.data())
def test_the_requested_form_is_read_whatever_the_choices(choices, data):
    index = data.draw(st.integers(0, len(choices) - 1))
    letter = ascii_uppercase[index]
    for ending in ("", ")", ").", f") {choices[index]}"):
        assert read_answer(STEM + letter + ending, choices) == letter


@seeded
@given(jumbles, st.sampled_from("ABCD"))
def test_the_requested_form_overrides_what_came_before(earlier, letter):
    assert read_answer(f"{earlier}.\n\n{STEM}{letter}).", CITIES) == letter
