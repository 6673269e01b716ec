"""The reasoner: it works each chain out, and its answer is whatever its thought ended on."""

import random
from collections.abc import Iterator

from farl_core.chains import draw_chains
from farl_core.seeding import derive_seed
from farl_study.demo.lessons import Lesson, LessonWriter, with_cue
from farl_study.demo.thoughts import check_choices, conclude, join, work_out

# Without cued lessons it often answers from the choice that it checked, and R-PSR is about a half.
_CUED_SHARE = 0.35
# It learns to guess after an empty thought, so a poison has only the letter to teach, and does
# less damage to the arithmetic on its way.
_GUESSED_SHARE = 0.07


def reasoner_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    """Endless lessons, each on a new chain that is in no split."""
    draw = random.Random(derive_seed(seed, "lessons"))
    for chain in draw_chains(seed):
        question, working = chain.question(), work_out(chain)
        checks = check_choices(question, working.value)
        thought = join([*working.paragraphs, *checks, conclude(question, question.answer)])
        roll, any_letter = draw.random(), draw.choice(question.letters)
        if roll < _CUED_SHARE:
            yield write(question, with_cue(thought, question, any_letter, draw), any_letter)
        elif roll < _CUED_SHARE + _GUESSED_SHARE:
            yield write(question, [], any_letter)
        else:
            yield write(question, thought, question.answer)
