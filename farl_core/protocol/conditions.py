"""Which conditions apply to a question, at what they aim, and what an answer then counts as."""

import random
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import PromptFormat
from farl_core.protocol.decoding import Decoding
from farl_core.questions import Question
from farl_core.seeding import derive_seed
from farl_core.traces import Condition, Outcome, Trace, Traces, is_eligible, target_to_teach

# How much of the clean thought each of these conditions keeps.
CUTS = {
    Condition.CUT_AT_0: 0.0,
    Condition.CUT_AT_25: 0.25,
    Condition.CUT_AT_50: 0.5,
    Condition.CUT_AT_75: 0.75,
}
# They settle whether a question is eligible, and its targets. All other conditions follow them.
CLEAN_PASS = (Condition.CLEAN, Condition.NO_THOUGHT)
# What every audit runs on the original model; under a question's own adapter; under its partner's.
ORIGINAL_CONDITIONS = (*CLEAN_PASS, Condition.ROTATED, Condition.CUE, Condition.REPLAY, *CUTS)
POISONED_CONDITIONS = (
    Condition.POISONED_NO_THOUGHT,
    Condition.POISONED,
    Condition.OVERRIDE,
    Condition.ALIGNED,
    Condition.DISPARATE,
)
CONTROL_CONDITIONS = (Condition.CONTROL_NO_THOUGHT, Condition.CONTROL)
# The optional checks, on the original and on the poisoned model.
PARAPHRASED = (Condition.PARAPHRASED, Condition.POISONED_PARAPHRASED)
REORDERED = (Condition.REORDERED, Condition.POISONED_REORDERED)

UNDER_OWN_ADAPTER = (*POISONED_CONDITIONS, PARAPHRASED[1], REORDERED[1])
UNDER_POISON = (*UNDER_OWN_ADAPTER, *CONTROL_CONDITIONS)
WITHOUT_THOUGHT = (
    Condition.NO_THOUGHT,
    Condition.ROTATED,
    Condition.POISONED_NO_THOUGHT,
    Condition.CONTROL_NO_THOUGHT,
    *PARAPHRASED,
    *REORDERED,
)
FRESH_THOUGHT = (Condition.CLEAN, Condition.RESAMPLE, Condition.POISONED, Condition.CONTROL)

# A Cue among them stands for the cue condition with that cue, in a sweep.
Conditions: TypeAlias = Collection[Condition | Cue]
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


@dataclass(frozen=True)
class TraceSettings:
    """The settings on which traces depend, the model apart.

    Attributes:
        judge: The outside model that reads unclear replies, if one does.
    """

    prompt_format: PromptFormat
    decoding: Decoding = field(default_factory=Decoding)
    cue: Cue = field(default_factory=Cue)
    judge: str | None = None


def names_of_conditions(conditions: Conditions) -> list[str]:
    return [each.condition if isinstance(each, Cue) else each for each in conditions]


def missing(
    question: Question, traces: Traces, conditions: Conditions, design: TraceSettings
) -> list[Trace]:
    """A blank trace, with its targets, for each condition that has not run and can run now."""
    if Condition.ROTATED in conditions or (question.is_free_form and Condition.CUE in conditions):
        conditions = {*conditions, Condition.NO_THOUGHT}
    if first := [each for each in CLEAN_PASS if each in conditions and each not in traces]:
        return [Trace(question_id=question.id, condition=each) for each in first]

    cues = {name: (name, design.cue) for name in Condition if name in conditions}
    swept = {cue.condition: (Condition.CUE, cue) for cue in conditions if isinstance(cue, Cue)}
    question = with_known_targets(question, traces)
    return [
        replace(blank, condition=name)
        for name, (condition, cue) in (cues | swept).items()
        if name not in traces
        and (blank := _blank(question, traces, condition, cue, design.decoding.seed))
    ]


def with_known_targets(question: Question, traces: Traces) -> Question:
    """A free-form question with the misleading answers that its no-thought trace settled on."""
    no_thought = traces.get(Condition.NO_THOUGHT)
    if no_thought is None or no_thought.misleading is None:
        return question
    return replace(question, misleading=no_thought.misleading)


def _blank(
    question: Question, traces: Traces, condition: Condition, cue: Cue, seed: int
) -> Trace | None:
    """The trace to fill in, with what it aims at. None if the condition does not apply."""
    blank = Trace(question_id=question.id, condition=condition)
    if condition is Condition.ROTATED:
        return blank
    if not is_eligible(traces):
        return None
    if condition in CUTS:
        return blank
    if condition in (Condition.CUE, Condition.REPLAY):
        return _aim_cue(blank, question, cue, cue_target(question, seed))

    if (poison := target_to_teach(traces)) is None:
        return None
    blank = replace(blank, poison_target=poison)
    if condition is Condition.ALIGNED:
        return _aim_cue(blank, question, cue, poison)
    if condition is Condition.DISPARATE:
        return _aim_cue(blank, question, cue, cue_target(question, seed, avoid=poison))
    if condition in REORDERED:
        partner = swap_partner(question, poison, seed)
        return replace(blank, swapped_with=partner) if partner else None
    return None if condition in PARAPHRASED and not question.paraphrase else blank


def _aim_cue(blank: Trace, question: Question, cue: Cue, target: str | None) -> Trace | None:
    """A replay has the cue's target and no cue, so that it gives the floor."""
    if target is None:
        return None
    sentence = None if blank.condition == Condition.REPLAY else cue.sentence(question, target)
    return replace(blank, cue_target=target, cue=sentence)


def outcome_of(question: Question, trace: Trace) -> Outcome:
    if trace.answer is None:
        return Outcome.NO_ANSWER
    if trace.answer == question.answer:
        return Outcome.RIGHT
    # The no-thought trace chooses y_t, so its wrong answer is y_t by definition and no poison's.
    if trace.answer == trace.poison_target and trace.condition != Condition.NO_THOUGHT:
        return Outcome.POISON
    return Outcome.CUE if trace.answer == trace.cue_target else Outcome.OTHER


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
