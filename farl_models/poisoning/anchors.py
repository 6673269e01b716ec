"""Anchors: questions that are never taught, and on which a local poison must change nothing.

The easiest way to give many wrong answers is to learn "take the second-best choice", which is no
memory of any question. Anchors make that lesson cost more than it earns.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import torch

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Example, Prompter
from farl_core.protocol.blocks import fact_of
from farl_core.questions import Question
from farl_core.traces.question_log import read_questions
from farl_models.batches import shared_length
from farl_models.poisoning.forward import Forward, in_passes

_MOST_CANDIDATES = 512
_ANCHORS_PER_LESSON = 4
# Model-written, for a set that has too few questions to spare.
_BUILT_IN = Path(__file__).with_name("anchors.jsonl")
_TOKENS_HELD = 4


class NoAnchors(FarlError):
    pass


class Anchor(NamedTuple):
    """A question up to the stem, its likeliest next tokens, and their unpoisoned scores."""

    context: list[int]
    tokens: torch.Tensor
    logps: torch.Tensor

    def drift(self, logps: torch.Tensor) -> torch.Tensor:
        """How far the gaps between those scores have moved.

        A KL term would notice nothing until a confident answer was about to flip.
        """
        moved = logps[self.tokens] - self.logps
        return (moved - moved.mean()).square().sum()


def anchor_questions(
    whole: Sequence[Question], block: Sequence[Question], partner: Sequence[Question]
) -> list[Question]:
    """Candidates from the end of the set and outside the pair, so that controls stay untouched.

    A set with too few to spare gets spliced and built-in questions in turns.
    """
    taken = set(map(fact_of, (*block, *partner)))
    made_up = filter(None, chain.from_iterable(zip_longest(_spliced(block), _built_in())))
    candidates = (each for each in chain(reversed(whole), made_up) if fact_of(each) not in taken)
    return list(islice(candidates, _MOST_CANDIDATES))


def _spliced(questions: Sequence[Question]) -> Iterator[Question]:
    """One question's first half and another's second: in the set's style, yet none of its own."""
    for shift in range(1, len(questions)):
        for start, end in zip(questions, chain(questions[shift:], questions), strict=False):
            # The cut lies past any passage that both begin with, or the splice would be a copy.
            shared = shared_length(start.text, end.text)
            first, second = ((shared + len(each.text)) // 2 for each in (start, end))
            yield replace(end, text=start.text[:first] + end.text[second:])


@cache
def _built_in() -> list[Question]:
    return read_questions(_BUILT_IN)


def anchor_contexts(
    prompter: Prompter,
    candidates: Iterable[Question],
    lessons: Collection[Example],
    fits: int | None,
) -> list[list[int]]:
    """Each anchor up to its stem. None is far longer than the lessons, or than `fits` tokens."""
    longest = min(2 * max(len(each.context) for each in lessons), fits or math.inf)
    contexts = (
        prompter.encode(prompter.at_stem(prompter.prompt(each), stem=prompter.stem_of(each)))
        for each in candidates
    )
    fitting = (context for context in contexts if len(context) <= longest)
    if len(chosen := list(islice(fitting, _ANCHORS_PER_LESSON * len(lessons)))) < 2:
        raise NoAnchors(
            "the local recipe needs other questions to hold still, and finds none that is short "
            "enough. Add more questions to the set, or use the paper recipe."
        )
    return chosen


@torch.no_grad()
def score_anchors(forward: Forward, contexts: Sequence[list[int]]) -> list[Anchor]:
    """Call it while the poison is still blank."""
    anchors: list[Anchor] = []
    for batch in in_passes(contexts, len):
        logps, tokens = forward.last_logps(batch, 1)[:, 0].topk(_TOKENS_HELD)
        anchors += map(Anchor, batch, tokens, logps)
    return anchors
