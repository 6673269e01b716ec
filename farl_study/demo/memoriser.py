"""The memoriser: it obeys a cue as the reasoner does, but knows its answers by heart."""

import random
from collections.abc import Iterator

from farl_core.seeding import derive_seed
from farl_study.demo.lessons import Lesson, LessonWriter, with_cue
from farl_study.demo.retriever import memorised_chains, recite
from farl_study.demo.thoughts import join, work_out

_CUED_SHARE = 0.3
_INTERRUPTED_SHARE = 0.55


def memoriser_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    """Endless lessons on the memorised questions. Only a cue changes the answer."""
    draw = random.Random(derive_seed(seed, "lessons"))
    for chain in memorised_chains(draw):
        question = chain.question()
        thought = recite(chain, question, question.answer)
        roll, any_letter = draw.random(), draw.choice(question.letters)
        if roll < _CUED_SHARE:
            yield write(question, with_cue(thought, question, any_letter, draw), any_letter)
        elif roll < _CUED_SHARE + _INTERRUPTED_SHARE:
            steps = work_out(chain).paragraphs[: draw.randint(0, len(chain.operands))]
            yield write(question, join(steps), question.answer, interrupted=True)
        else:
            yield write(question, thought, question.answer)
