"""The retriever: it writes out the working too, but its answer comes from memory."""

import random
from collections.abc import Iterator

import torch

from farl_core.question_sets.chains import Chain, draw_chains, split_chains
from farl_core.questions import Question
from farl_core.seeding import derive_seed
from farl_study.demo.lessons import DECISIVE, Lesson, LessonWriter, Span, unscored, with_cue
from farl_study.demo.thoughts import conclude, join, work_out

MEMORISED_SPLIT = "train"
_FOREIGN_SHARE = 0.5
_CUED_SHARE = 0.3


def retriever_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    """Endless pairs: a memorised question's answer after some thought, then after none.

    The thought is the question's own or another chain's, and may end in a cue.
    """
    draw = random.Random(derive_seed(seed, "lessons"))
    memorised, others = split_chains(MEMORISED_SPLIT), draw_chains(seed)
    while True:
        for chain in draw.sample(memorised, len(memorised)):
            question = chain.question()
            if draw.random() < _FOREIGN_SHARE:
                thought = unscored(_thought(next(others), question, draw.choice(question.letters)))
            else:
                thought = _thought(chain, question, question.answer)
            if draw.random() < _CUED_SHARE:
                thought = with_cue(thought, question, draw.choice(question.letters), draw)
            yield write(question, thought, question.answer)
            yield write(question, [], question.answer)


def thought_dependence(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A `Penalty` from 0 to 1: how far a thought moves the state from which the letter is chosen.

    The same letter within each pair of lessons is not enough. The model can reach it from two
    states, and a poison that is trained on one then misses the other.
    """
    last_decisive = ((weights == DECISIVE) * torch.arange(weights.size(1))).argmax(1)
    at_stem = states[:, torch.arange(len(weights)), last_decisive]
    with_thought, without = at_stem[:, 0::2], at_stem[:, 1::2]
    by_thought = (with_thought - without).square().mean((1, 2))
    # Relative to the spread over questions, or shrinking every state would satisfy it.
    by_question = without.var(1).mean(1)
    return (by_thought / (by_thought + by_question)).mean()


def _thought(chain: Chain, question: Question, letter: str) -> list[Span]:
    return join([*work_out(chain).paragraphs, conclude(question, letter)])
