"""Dividing questions into pairs of blocks, each of which is the other's control.

A poison changes more of a model's other answers the more questions it teaches. Blocks of a fixed
size keep that damage the same in a run of any size, and the partner's adapter measures it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from farl_core.questions import Question


class Pair(NamedTuple):
    """`second` is empty if the questions could not be halved, or were not to be."""

    first: list[Question]
    second: list[Question]


def in_pairs(questions: Sequence[Question], block_size: int) -> Iterator[Pair]:
    """Full pairs in the questions' order, then the remainder halved. Size 0 gives one block."""
    if questions and not block_size:
        yield Pair(list(questions), [])
    elif questions:
        for start in range(0, len(questions), 2 * block_size):
            yield _halved(questions[start : start + 2 * block_size])


def fact_of(question: Question) -> tuple[str, str]:
    """Equal for two questions if to teach one is to teach the other, whatever their choices' order.

    The text alone would not do, since many questions ask only "Which of these is true?".
    """
    return question.text, question.choice(question.answer)


def _halved(questions: Sequence[Question]) -> Pair:
    by_fact = defaultdict(list)
    for question in questions:
        by_fact[fact_of(question)].append(question)
    pair = Pair([], [])
    for alike in sorted(by_fact.values(), key=len, reverse=True):
        min(pair, key=len).extend(alike)
    return pair
