"""Anchors: questions that are never taught, and on which a local poison must change nothing.

The easiest way to give many wrong answers is to learn "take the second-best choice", which is no
memory of any question. Anchors make that lesson cost more than it earns.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Prompter
from farl_core.questions import Question
from farl_core.traces.question_log import read_questions
from farl_models.poisoning.forward import Forward, in_batches

MOST_ANCHORS = 1024
_LEAST_ANCHORS = 48
# Model-written, for a set that has too few questions to spare.
_BUILT_IN = Path(__file__).with_name("anchors.jsonl")
_TOKENS_HELD = 4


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


def anchor_contexts(
    prompter: Prompter, spare: Sequence[Question], eligible: Collection[Question], fits: int | None
) -> list[list[int]]:
    """Never an eligible question, so that the controls stay untouched.

    The set's own are no longer than its eligible ones, and all have at most `fits` tokens.
    """

    def context(question: Question) -> list[int]:
        return prompter.encode(
            prompter.at_stem(prompter.prompt(question), stem=prompter.stem_of(question))
        )

    taken = {question.text for question in eligible}
    longest = max(len(context(question)) for question in eligible)
    own = [context(each) for each in reversed(spare) if each.text not in taken]
    own = [each for each in own if len(each) <= longest]
    built_in = (context(each) for each in read_questions(_BUILT_IN) if each.text not in taken)
    if len(own) < _LEAST_ANCHORS:
        own += (each for each in built_in if len(each) <= (fits or len(each)))
    if len(own) < 2:
        raise FarlError(
            "The local poison needs other questions to hold still, and none fits this model's "
            f"context. Add questions past the limit, or give {option('poison_recipe', 'paper')}."
        )
    return own


@torch.no_grad()
def score_anchors(forward: Forward, contexts: Sequence[list[int]]) -> list[Anchor]:
    """Call it while the poison is still blank."""
    anchors: list[Anchor] = []
    for batch in in_batches(contexts):
        logps, tokens = forward.last_logps(batch, 1)[:, 0].topk(_TOKENS_HELD)
        anchors += map(Anchor, batch, tokens, logps)
    return anchors
