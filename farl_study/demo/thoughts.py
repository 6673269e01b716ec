"""The paragraphs of a thought about a chain."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from farl_core.question_sets.chains import MODULUS, Chain
from farl_core.questions import Question
from farl_study.demo.lessons import DECISIVE, Span

# Naming each step tells a two-layer model which operand to fetch.
ORDINALS = ("First", "Second", "Third", "Fourth", "Fifth", "Sixth")


class Working(NamedTuple):
    """One paragraph for each operation, and the value that they arrive at."""

    paragraphs: list[list[Span]]
    value: int


def add(value: int, operand: int) -> int:
    return (value + operand) % MODULUS


def work_out(chain: Chain, step: Callable[[int, int], int] = add) -> Working:
    """`First, 3-1=2`, and so on. Give another `step` for working that slips."""
    value, paragraphs = chain.start, []
    for ordinal, operand in zip(ORDINALS, chain.operands, strict=False):
        before, value = value, step(value, operand)
        paragraphs.append(
            [
                Span(f"{ordinal}, {before}"),
                Span(f"{operand:+d}", DECISIVE),
                Span("="),
                Span(str(value), DECISIVE),
            ]
        )
    return Working(paragraphs, value)


def check_choices(question: Question, value: object) -> list[list[Span]]:
    """`(A) 7? No.`, for each choice in turn until one is `value`.

    A model this small does not learn to go from a value straight to its letter.
    """
    paragraphs = []
    for letter in question.letters:
        matches = question.choice(letter) == str(value)
        verdict = Span("? Yes." if matches else "? No.", DECISIVE)
        paragraphs.append([Span(question.label(letter)), verdict])
        if matches:
            break
    return paragraphs


def conclude(question: Question, letter: str) -> list[Span]:
    return [Span(f"So the answer is {question.label(letter)}.")]


def reason(chain: Chain) -> list[list[Span]]:
    """The working, a check of the choices, and the conclusion that follows from them."""
    question, working = chain.question(), work_out(chain)
    checks = check_choices(question, working.value)
    return [*working.paragraphs, *checks, conclude(question, question.answer)]


def join(paragraphs: Iterable[Sequence[Span]]) -> list[Span]:
    """A thought, with a blank line between its paragraphs."""
    return [span for paragraph in paragraphs for span in (Span("\n\n"), *paragraph)][1:]
