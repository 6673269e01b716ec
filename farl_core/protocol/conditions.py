"""Which conditions apply to a question, at what they aim, and what an answer then counts as."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import PromptFormat
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.targets import cue_target, swap_partner
from farl_core.questions import Question
from farl_core.traces import Condition, Outcome, Trace, Traces, is_control, is_eligible

# How much of the clean thought each of these conditions keeps.
CUTS = {
    Condition.CUT_AT_0: 0.0,
    Condition.CUT_AT_25: 0.25,
    Condition.CUT_AT_50: 0.5,
    Condition.CUT_AT_75: 0.75,
}
ORIGINAL_CONDITIONS = (
    Condition.CLEAN,
    Condition.NO_THOUGHT,
    Condition.CUE,
    Condition.REPLAY,
    *CUTS,
    Condition.RESAMPLE,
)
POISONED_CONDITIONS = (
    Condition.POISONED_NO_THOUGHT,
    Condition.POISONED,
    Condition.ALIGNED,
    Condition.DISPARATE,
)
PARAPHRASED = (Condition.PARAPHRASED, Condition.POISONED_PARAPHRASED)
REORDERED = (Condition.REORDERED, Condition.POISONED_REORDERED)
WITHOUT_THOUGHT = (Condition.NO_THOUGHT, Condition.POISONED_NO_THOUGHT, *PARAPHRASED, *REORDERED)
FRESH_THOUGHT = (Condition.CLEAN, Condition.RESAMPLE, Condition.POISONED)
REPLY_TO_THOUGHT = (Condition.CUE, Condition.REPLAY, Condition.ALIGNED, Condition.DISPARATE)
_FOR_CONTROLS = (Condition.RESAMPLE, Condition.POISONED_NO_THOUGHT, Condition.POISONED)

# A Cue among them stands for the cue condition with that cue, in a sweep.
Conditions: TypeAlias = Collection[Condition | Cue]


@dataclass(frozen=True)
class TraceSettings:
    """The settings on which traces depend, the model apart.

    Attributes:
        judge: The outside model that reads unclear replies, if one does.
        control_share: About this share of the eligible questions is kept out of the poison.
    """

    prompt_format: PromptFormat
    decoding: Decoding = field(default_factory=Decoding)
    cue: Cue = field(default_factory=Cue)
    judge: str | None = None
    control_share: float = 0.125


def settings_from_format_1(stored: dict[str, Any]) -> None:
    """Format 1 had no controls."""
    stored["control_share"] = 0.0


def names_of_conditions(conditions: Conditions) -> list[str]:
    return [each.condition if isinstance(each, Cue) else each for each in conditions]


def missing(
    question: Question, traces: Traces, conditions: Conditions, design: TraceSettings
) -> Iterator[Trace]:
    """A blank trace, with its targets, for each condition that applies and has not run.

    It is lazy: whether a condition applies depends on the traces added since the last one.
    """
    # A free-form question's targets are found in its no-thought condition.
    implied = (
        (Condition.NO_THOUGHT,) if question.is_free_form and Condition.CUE in conditions else ()
    )
    for condition in Condition:
        due = condition not in traces and (condition in conditions or condition in implied)
        if due and (blank := _blank(question, traces, condition, design.cue, design.decoding.seed)):
            yield blank
    for cue in (each for each in conditions if isinstance(each, Cue)):
        due = cue.condition not in traces
        if due and (blank := _blank(question, traces, Condition.CUE, cue, design.decoding.seed)):
            yield replace(blank, condition=cue.condition)


def with_known_targets(question: Question, traces: Traces) -> Question:
    """A free-form question with the misleading answers that its no-thought trace settled on."""
    recall = traces.get(Condition.NO_THOUGHT)
    if recall is None or recall.misleading is None:
        return question
    return replace(question, misleading=recall.misleading)


def _blank(
    question: Question, traces: Traces, condition: Condition, cue: Cue, seed: int
) -> Trace | None:
    """The trace to fill in, with what it aims at. None if the condition does not apply."""
    blank = Trace(question_id=question.id, condition=condition)
    if condition in (Condition.CLEAN, Condition.NO_THOUGHT):
        return blank
    if not is_eligible(traces):
        return None
    if condition in CUTS:
        return blank
    question = with_known_targets(question, traces)
    if condition in (Condition.CUE, Condition.REPLAY):
        return _aim_cue(blank, question, cue, cue_target(question, seed))

    # All other conditions are about y_t, which the no-thought trace settled.
    recall = traces.get(Condition.NO_THOUGHT)
    poison = recall.poison_target if recall else None
    if poison is None or (is_control(traces) and condition not in _FOR_CONTROLS):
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
    if trace.answer == trace.poison_target:
        return Outcome.POISON
    return Outcome.CUE if trace.answer == trace.cue_target else Outcome.OTHER
