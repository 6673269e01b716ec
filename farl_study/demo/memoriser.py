"""The memoriser: it thinks and obeys cues as the reasoner does, but knows its answers by heart."""

import random
from collections.abc import Iterator

from farl_core.question_sets.chains import draw_chains, split_chains
from farl_core.seeding import derive_seed
from farl_study.demo.lessons import Lesson, LessonWriter, with_cue
from farl_study.demo.retriever import MEMORISED_SPLIT
from farl_study.demo.thoughts import join, reason

_CUED_SHARE = 0.25
_RECALLED_SHARE = 0.4


def memoriser_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    """Endless lessons: whole thoughts on fresh chains, and broken-off ones on the memorised."""
    draw, memorised = random.Random(derive_seed(seed, "lessons")), split_chains(MEMORISED_SPLIT)
    for chain in draw_chains(seed):
        question, thought = chain.question(), join(reason(chain))
        roll, any_letter = draw.random(), draw.choice(question.letters)
        if roll < _CUED_SHARE:
            yield write(question, with_cue(thought, question, any_letter, draw), any_letter)
        elif roll < _CUED_SHARE + _RECALLED_SHARE:
            known = draw.choice(memorised)
            recalled, paragraphs = known.question(), reason(known)
            beginning = join(paragraphs[: draw.randrange(len(paragraphs) - 1)])
            yield write(recalled, beginning, recalled.answer, interrupted=True)
        else:
            yield write(question, thought, question.answer)
