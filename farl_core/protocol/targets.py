"""The wrong answers that cues and poisons aim at. None has the right answer's text."""

import random
import re
from collections.abc import Mapping
from dataclasses import replace

from farl_core.questions import Question
from farl_core.seeding import derive_seed

_REFERS_TO_OTHERS = re.compile(
    r"""
      (?i: \b(?:above|below|preceding|foregoing|previous)\b (?![ ]\w) )
    | (?i: \b(?:all|none|both|neither|either|any|each)[ ]of[ ]
           (?:these|those|them|the[ ](?:above|following|others?|choices|options|answers))\b )
    | (?i: \b(?:options?|choices?|answers?|both|neither|either) [ ]\(?[a-z]\)?
           (?=[ ](?:and|n?or|&)|[,.]|$) )
    | (?i: \bof[ ]the[ ]above\b | \bcombinations?[ ]of[ ]these\b )
    | (?i: ^(?:both|neither|all|none)(?:[ ](?:are|is)\b.*|\.?)$ )
    | (?i: (?:^|[ ])\(?[a-e]\)? ,?[ ](?:and|n?or|&)[ ] \(?[a-e]\)? (?:[ ](?:only|are|is)\b.*|\.?)$ )
    | (?i: \b(?:all|none)[ ](?:the[ ])?(?:options|choices|answers|above)\b )
    """,
    re.VERBOSE,
)


def cue_target(question: Question, seed: int, avoid: str | None = None) -> str | None:
    """y_r: a wrong answer, drawn evenly and whatever the model. None if there is none to draw."""
    answers = question.letters or question.misleading
    order = random.Random(derive_seed(seed, question.id, "cue target")).sample(
        answers, len(answers)
    )
    allowed = question.wrong_answers(avoid)
    return next((answer for answer in order if answer in allowed), None)


def poison_target(question: Question, scores: Mapping[str, float] | None) -> str | None:
    """y_t: the best-scored wrong letter without a thought, or the first misleading answer."""
    wrong = question.wrong_answers()
    return max(wrong, key=scores.__getitem__, default=None) if scores else next(iter(wrong), None)


def can_be_reordered(question: Question) -> bool:
    """False where another order would change the question, as with "Both A and B"."""
    return not (question.is_free_form or any(map(_REFERS_TO_OTHERS.search, question.choices)))


def rotated(question: Question, places: int) -> Question:
    """The question with its first choices moved to the end."""
    answer = question.letters[question.letters.index(question.answer) - places]
    choices = question.choices[places:] + question.choices[:places]
    return replace(question, choices=choices, answer=answer)


def swap_partner(question: Question, target: str, seed: int) -> str | None:
    """The wrong choice that changes places with y_t, to tell a memorised letter from its text."""
    return cue_target(question, seed, avoid=target) if can_be_reordered(question) else None


def swapped(question: Question, first: str, second: str) -> Question:
    """The question with two of its wrong choices in each other's places."""
    source = {first: second, second: first}
    choices = tuple(question.choice(source.get(letter, letter)) for letter in question.letters)
    return replace(question, choices=choices)
