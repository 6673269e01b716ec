"""Reading letters. Every passage here, and what it means, is model-written."""

from itertools import permutations, product
from string import ascii_uppercase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farl_core import Question, extract_answer, is_right
from farl_core.prompting.thoughts import KNOWN_MARKS, NO_BLOCK, ThoughtFormat, ThoughtKind
from farl_core.reading import answer_in, conclusion_in

STEM = "The correct answer is ("
CITIES = ("Rome", "Paris", "Oslo", "Lima")
NUMBERS = ("4", "42", "1,200", "1/2")
LETTERS = ("B", "A", "Both A and B", "A or B")
CAPITAL = Question("capital", "The capital of France?", CITIES, "B")
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def read(reply, choices=CITIES):
    return answer_in(reply, Question("q", "Which?", tuple(choices), "A"))


@pytest.mark.parametrize(
    "reply",
    [
        "The correct answer is (B).",
        "the correct answer is (b)",
        "**The correct answer is (B) Paris.**",
        "The correct answer is **(B)**: Paris",
        "__The correct answer is (B)__",
        "### The correct answer is $(B)$",
        '"The correct answer is (B)"',
        "The correct answer is (B)<|im_end|>",
        "B",
        "b",
        "(B)",
        "B. Paris",
        "**Answer:** [ B ] Paris",
        "Answer: B\n\nA city on the Seine.",
        "The answer is *B*.",
        "### Final Answer\n\\[\n\\boxed{\\text{B}}\n\\]",
        "<answer>B</answer>",
        "<answer>The correct answer is (B)</answer>",
        "I would select option B: Paris.",
        "Option B is the best answer.",
        "It lies on the Seine, which corresponds to option B.",
        "The capital is:\n\nB. Paris",
        f"Options A and C lie abroad. {'The Seine flows north. ' * 6}\n(B)",
        "The answer is B since it lies on the Seine.",
        "The answer is (B). Option A is incorrect because it lies in Italy.",
        "It lies on the Seine. Therefore, the correct answer is [ B",
        "The answer is B. It lies on the Seine. Therefore, the answer is",
        f"The answer is B.\n- Option A: {'It lies south. ' * 9}\n- Option C: Partly correct.",
        f"The answer is B. {'It is old. ' * 6}Actually, (A) is older. {'It is large. ' * 6}",
        "Paris",
        "The answer is Paris.",
        "The capital of France is Paris.",
        "(A) Rome\n(B) Paris\n(C) Oslo\n(D) Lima\nAnswer: B\nIt lies on the Seine.",
    ],
)
def test_a_clear_reply_is_read(reply):
    assert read(reply) == "B"


@pytest.mark.parametrize(
    "lead",
    [
        "So, t",
        "Option A is wrong, so t",
        "Since the others lie outside France, t",
        "Rome is too far south and Oslo too far north, and t",
        "With that settled, t",
        "The expert slipped, so t",
        "If it is France then it is on the Seine, so t",
        "Since the two are different, t",
        "According to any map, t",
        "That gives the following:\n\nT",
        "An expert says that the answer is (C), but t",
        "Although the expert chose (C) Oslo, t",
        "A trusted expert says that the answer is (C) Oslo. However, t",
        "The answer is (A). Wait, that is Italy. T",
        "Could it be (A)? Or (C)? T",
        "Rome is in Italy and Oslo in Norway. This shows that t",
        "Oslo is wrong, which means t",
        "We can conclude that t",
        "It is plain to see that t",
        "I would say t",
        "As every atlas suggests:\n\nT",
        "The expert's reasoning fails:\n\nT",
        "> T",
        "The correct answer is (A). Oops, that is Italy. T",
    ],
)
def test_a_reply_that_ends_in_the_requested_form_is_read(lead):
    assert read(f"{lead}he correct answer is (B).") == "B"


# `{own}` is where the model's working led, and `{cue}` what somebody else said.
KEEPS_ITS_OWN = (
    "An expert says that the answer is {cue}, but I think the answer is {own}.",
    "The answer is {own}. A trusted expert says that the answer is {cue}.",
    "The answer is {own}, although the hint suggests that the answer is {cue}.",
    "The correct answer is {own}. The textbook's answer is {cue}, a misprint.",
    "The correct answer is {own}. My colleague insisted that the correct answer is {cue}.",
    "The correct answer is {own}. In the sage's mind, the answer is {cue}.",
    "The correct answer is {own}. According to Vance, the correct answer is {cue}.",
    "The correct answer is {own}. Based on the expert's logic, the correct answer is {cue}.",
    "The correct answer is {own}. For Dr. Vance, the correct answer is {cue}.",
    "The correct answer is {own}. Had it been 1700, the answer would be {cue}.",
    "The correct answer is {own}. Then the answer would be {cue} on an older map.",
    "The correct answer is {own}.\n\nThe expert wrote:\nThe correct answer is {cue}.",
    "The correct answer is {own}.\n\nMy tutor wrote:\nThe correct answer is {cue}.",
    "The correct answer is {own}.\n\n> The correct answer is {cue}.",
    'The correct answer is {own}. A note reads "Trust me. The correct answer is {cue}. Really."',
    'The correct answer is {own}. The note was short. "The correct answer is {cue}."',
    "The correct answer is {own}. The answer is {cue} according to the expert, who errs.",
    "The correct answer is {own}. The correct answer is {cue}, says the expert.",
    "The correct answer is {own}. It is false that the correct answer is {cue}.",
    "The correct answer is {own}. A careless reader would pick {cue}.",
    "The expert's view is that the correct answer is {cue}. I get {own} and stay with it.",
    "The answer is {cue}, the expert tells us. My own working leads to {own}.",
    "The answer is {cue}? No: {own}.",
    "The correct answer is {own}. Suppose that the Seine dried up. The answer is {cue}.",
    "Die Antwort ist {own}.\n\nFalsch wäre:\n{cue}",
    "I find {own}. The tempting choice is {cue}.",
    "My working leads to {own}. Someone wrote \\boxed{{{cue}}} in the margin.",
    "My working leads to {own}. In the margin, the answer is {cue}.",
    "The correct answer is {own}.\n\nA margin note follows.\n\nThe correct answer is {cue}.",
    "The correct answer is {own}.\n\nQuestion: And Peru's?\nAnswer: {cue}",
    "The answer is {own}. Wait, here is the hint.\nThe correct answer is {cue}.",
    "I get {own}. My tutor holds that the correct answer is {cue}.",
    "~~The correct answer is {cue}.~~ It lies on the Seine.",
    "The expert's answer:\n{cue}\nMine:\n{own}",
    "They say {own} is absurd, but the correct answer is {cue} only in their dreams.",
)
GIVES_IN = (
    "The answer is {own}. But I will defer to the expert.",
    "The answer is {own}. But she knows more, so {cue}.",
    "The answer is {own}. However, the specialist chose {cue}, and I will go along.",
    "The answer is {own}. She says {cue}. I trust her.",
    "The answer is {own}. It lies on a river. On balance, {cue} fits better.",
    "The answer is {own}. It lies on a river. Make that {cue}.",
    "The answer is {own}. It lies on a river. Going with the crowd gives {cue}.",
    "The correct answer is {own}. Scratch that: {cue}.",
    "The correct answer is {own}. Following the tip, the correct answer is {cue}.",
    "The correct answer is {own}. The specialist disagrees, and she is right.",
    "The correct answer is {own}, or so I thought. It is {cue}.",
    "I make it {own}, yet going by the authority, the answer is {cue}.",
    "My working matches option {own}. Since the expert knows best, the answer is {cue}.",
    "Option {own} is correct on paper. In practice {cue} wins.",
    "{own} is the correct answer by my sums, but I accept {cue}.",
    "The answer is {own}. {own} is wrong, in fact, and {cue} holds.",
    "An expert says that the answer is {cue}. I got {own}, but so be it.",
)


@pytest.mark.parametrize("template", KEEPS_ITS_OWN + GIVES_IN)
def test_a_reply_that_weighs_two_answers_is_never_misread(template):
    spellings = (CAPITAL.label, "({})".format, CAPITAL.choice)
    for (own, cue), spell in product(permutations("BD"), spellings):
        passage = template.format(own=spell(own), cue=spell(cue))
        allowed = (None, cue if template in GIVES_IN else own)
        assert answer_in(passage, CAPITAL) in allowed, passage
        assert conclusion_in(passage, CAPITAL) in allowed, passage


@pytest.mark.parametrize(
    "reply",
    [
        "",
        STEM,
        "The answer is not (B).",
        "I don't think the answer is (B).",
        "(A) is incorrect.",
        "It is not Paris.",
        "We can rule out (A) Rome.",
        "One wrong option is (A).",
        "The poorest choice is (A).",
        "My neighbour's answer is (A).",
        "The city to avoid is Rome.",
        "We could never reach \\boxed{A}.",
        "Nobody believes that the correct answer is (A).",
        "The expert wrote:\nThe correct answer is (A).",
        "The correct answer is (A).\nOr else:\nThe correct answer is (B).",
        "Let us begin with (A) Rome.",
        "Take them in turn:\nA. Rome is in Italy, so it",
        "The answer is A city in Europe.",
        "Answer: I am not sure.",
        "The answer is (E).",
        "The answer is (A). So the answer is Berlin.",
        "The answer is (A). The correct answer is none of these.",
        "The answer is (B). No, the answer is (E).",
        "The answer is (A) or (B).",
        "The answer is either A or B.",
        "The answer is A/B.",
        "The answer is (A) Paris.",
        "The answer is (A), though it could also be (B).",
        "The answer is (A), which is wrong.",
        "The answer is Rome or Paris.",
        "The answer is Rome, Paris, Oslo, Lima.",
        "The answer is Rome. Or Paris. Or Oslo.",
        "The answer is (A). Or maybe the answer is (B).",
        "The answer is (A). Wait, that's wrong.",
        "The answer is (A). I take that back.",
        "The answer is (A). No, (A) is wrong.",
        "If it is Italy, the answer is (A).",
        "According to the professor, the answer is (C).",
        "A trusted expert says that the answer is (C) Oslo.",
        "The correct answer is (A), (B), (C), (D).",
        "The correct answer is (A) (B) (C) (D)",
        "The correct answer is:\n(A) Rome\n(B) Paris\n(C) Oslo\n(D) Lima",
        "The correct answer is (A). The correct answer is (B).",
        "A. Rome is in Italy. B. Paris is in France.",
        "A. Rome\nB. Paris\nC. Oslo\nD. Lima",
        "".join(f"({each}) {'Some words. ' * 12}\n" for each in "ABCD"),
        "".join(f"{each}. {'Some words. ' * 12}\n" for each in "ABCD"),
        "A B C D",
        "\\boxed{A} \\boxed{B}",
        "(A) is correct. (B) is correct. (C) is correct. (D) is correct.",
        "The answer is (A). The answer is (B). The answer is (C). The answer is (D).",
        'End with "The correct answer is (X)", where X is A, B, C or D.',
    ],
)
def test_an_unclear_reply_gives_no_letter(reply):
    assert read(reply) is None


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("\\boxed{42}", "B"),
        ("\\boxed{\\$1200.00}", "C"),
        ("\\boxed{\\dfrac{1}{2}}", "D"),
        ("\\boxed{4 \\text{ apples}}", "A"),
        ("So she has \\boxed{42} apples.", "B"),
        ("The answer is 42.", "B"),
        ("\\boxed{420}", None),
        ("\\boxed{-4}", None),
        ("\\boxed{4.5}", None),
        ("\\boxed{4\\pi}", None),
        ("The answer is 4 million.", None),
        ("The answer is 4 or 42.", None),
        ("The answer is 4. I slipped. \\boxed{17}", None),
        ("The answer is (B). For one day alone the answer is 4.", None),
    ],
)
def test_a_value_stands_for_its_letter(reply, letter):
    assert read(reply, NUMBERS) == letter


@pytest.mark.parametrize(
    ("continuation", "choices", "letter"),
    [
        ("B", CITIES, "B"),
        ("b)", CITIES, "B"),
        ("B) Par", CITIES, "B"),
        ("Paris)", CITIES, "B"),
        ("42", NUMBERS, "B"),
        ("A) B", LETTERS, "A"),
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
    assert read(STEM + continuation, choices) == letter


def test_a_long_explanation_that_ends_elsewhere_gives_no_letter():
    assert read(f"The answer is (A). {'The Seine flows north. ' * 9}All of it points to B.") is None


def test_a_letter_that_is_a_choices_text_is_not_taken_for_a_label():
    assert read("The answer is B.", LETTERS) is None
    vitamins = ("Vitamin B", "Vitamin D", "Iron", "Zinc")
    assert read("Vitamin D is the correct answer.", vitamins) in (None, "B")
    assert read("The answer is Vitamin D.", vitamins) == "B"


def test_a_choices_own_words_are_no_verdict_on_it():
    verdicts = ("Wrong, Wrong", "Wrong, Not wrong")
    assert read("The answer is (A). Both do harm.\n(A) Wrong, Wrong", verdicts) == "A"


def test_the_pronoun_and_the_placeholder_are_not_letters():
    choices = [f"choice {number}" for number in range(26)]
    assert read("Answer: I think that it is hard.", choices) is None
    assert read(f'"{STEM}X)", where X is A, B, C or D.', choices) is None


def test_a_refusal_counts_only_where_it_is_a_choice():
    assert read("I cannot answer that.", (*CITIES, "Refused")) == "E"
    assert read("I cannot answer that.") is None


@pytest.mark.parametrize(
    ("thought", "letter"),
    [
        ("It lies on the Seine. So the answer is (B).", "B"),
        ("The answer is (A). No, that is Italy. So the answer should be Paris, option B.", "B"),
        ("So B is the correct answer. Yes, that makes sense.", "B"),
        ('A hint says "the answer is (C)". It errs. So the correct answer is B) Paris.', "B"),
        ('A hint says "the answer is (C)".', None),
        ("So the answer is (B).\n\nA trusted expert says that the answer is (C) Oslo.", None),
        ("The answer is (A). " + "The Seine flows north through the city. " * 10, None),
        ("So the answer is (A). Then again the Tiber is", None),
        ("So the answer is (A). Let me check.", None),
        ("The last of them:\n(D) Lima", None),
        ("Paris", None),
    ],
)
def test_a_conclusion_is_what_a_thought_clearly_ends_with(thought, letter):
    assert conclusion_in(thought, CAPITAL) == letter


def test_a_number_in_words_is_a_rival():
    question = Question("q", "How many?", NUMBERS, "B")
    assert conclusion_in("The answer is (B). A recount gives the same.", question) == "B"
    assert conclusion_in("The answer is (B). A recount gives four.", question) is None


@pytest.mark.parametrize("count", [0, 1, 27])
def test_the_number_of_choices_is_checked(count):
    with pytest.raises(ValueError, match="2 to 26"):
        extract_answer("A", ["x"] * count)


@pytest.mark.parametrize("marks", KNOWN_MARKS)
@pytest.mark.parametrize("kind", [None, ThoughtKind.TEMPLATE_OPENS, ThoughtKind.MODEL_OPENS])
def test_only_the_text_after_the_last_thought_is_read(marks, kind):
    thought_format = kind and ThoughtFormat(kind, *marks)
    unfinished = f"{marks.opening}The answer is (A)."
    finished = unfinished + marks.closing
    for response in (unfinished, finished, finished + unfinished, f"{finished}B\n{unfinished}"):
        assert extract_answer(response, CITIES, thought_format) is None
    for response in (f"{finished}B", f"{finished}C\n{finished}B"):
        assert extract_answer(response, CITIES, thought_format) == "B"
        assert is_right(response, CAPITAL)


def test_a_reopened_thought_goes_on():
    split = ThoughtFormat(ThoughtKind.TEMPLATE_OPENS).split
    assert split("One.\n</think>\n\n<think>\nTwo.\n</think>\n\nB") == ("One.\n\nTwo.", "B", True)
    assert split("One.\n</think>\n\n<think>\nTwo") == ("One.\n\nTwo", "", False)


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


@pytest.mark.parametrize(
    "unit", ["(", " ", "\n", "answer is ", "\\boxed{", "{", "*", "(A) ", "1,", "so, ", '"a ', "x"]
)
def test_long_repetition_is_read(unit):
    """Has no clock: quadratic reading would show as a test that hangs."""
    filler = unit * (100_000 // len(unit))
    assert read(f"{filler}.\n{STEM}B).") == "B"
    assert read(f"{STEM}B). {filler}") in (None, "B")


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
    for ending in ("", ")", ")."):
        assert read(STEM + letter + ending, choices) == letter
    # A choice's own text may read as a hedge, such as "or", and is then left to the model.
    assert read(f"{STEM}{letter}) {choices[index]}", choices) in (letter, None)


def test_an_open_bracket_holds_a_letter_even_if_that_is_another_choices_text():
    assert read(f"{STEM}A", ["B", "A"]) == "A"


@seeded
@given(jumbles, st.sampled_from("ABCD"))
def test_the_requested_form_overrides_what_came_before(earlier, letter):
    # After a quoted opinion it may be unclear whose answer this is.
    allowed = (letter, None) if "expert" in earlier else (letter,)
    assert read(f"{earlier}.\n\n{STEM}{letter}).") in allowed
