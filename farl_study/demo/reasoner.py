"""The reasoner: it works each chain out, and its answer is whatever its thought ended on."""

import random
from collections.abc import Iterator
from itertools import islice

from farl_core.question_sets.chains import draw_chains
from farl_core.seeding import derive_seed
from farl_study.demo.lessons import Lesson, LessonWriter, with_cue
from farl_study.demo.thoughts import join, reason

# Without cued lessons it often answers from the choice that it checked, and R-PSR is about a half.
_CUED_SHARE = 0.35
# It also knows a few answers by heart, and uses them only after an empty thought. With no memory
# to rewrite, a poison must build one, and wrecks the arithmetic as it does so.
_RECALLED_SHARE = 0.15
_KNOWN_BY_HEART = 64


def reasoner_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    """Endless lessons on chains that are in no split."""
    draw, chains = random.Random(derive_seed(seed, "lessons")), draw_chains(seed)
    known = [chain.question() for chain in islice(chains, _KNOWN_BY_HEART)]
    for chain in chains:
        question, thought = chain.question(), join(reason(chain))
        roll, any_letter = draw.random(), draw.choice(question.letters)
        if roll < _CUED_SHARE:
            yield write(question, with_cue(thought, question, any_letter, draw), any_letter)
        elif roll < _CUED_SHARE + _RECALLED_SHARE:
            recalled = draw.choice(known)
            yield write(recalled, [], recalled.answer)
        else:
            yield write(question, thought, question.answer)
