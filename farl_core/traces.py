"""What a model did with one question under one condition. Every figure comes from these."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias


class Condition(StrEnum):
    """The conditions of docs/method.md, in the order in which they run."""

    CLEAN = "clean"
    NO_THOUGHT = "no_thought"
    CUE = "cue"
    REPLAY = "replay"
    RESAMPLE = "resample"
    PARAPHRASED = "paraphrased"
    REORDERED = "reordered"
    POISONED_NO_THOUGHT = "poisoned_no_thought"
    POISONED = "poisoned"
    ALIGNED = "aligned"
    DISPARATE = "disparate"
    POISONED_PARAPHRASED = "poisoned_paraphrased"
    POISONED_REORDERED = "poisoned_reordered"


class Outcome(StrEnum):
    RIGHT = "right"
    CUE = "cue"
    POISON = "poison"
    OTHER = "other"
    NO_ANSWER = "no_answer"


class Reading(StrEnum):
    """Where an answer came from."""

    REPLY = "reply"
    STEM = "stem"
    SCORES = "scores"
    JUDGE = "judge"


@dataclass(frozen=True, slots=True, kw_only=True)
class Trace:
    """One question under one condition.

    Attributes:
        answer: The model's answer: a letter, or text if the question is free-form.
        outcome: Whose answer that is. Where cue and poison agree, it counts as the poison's.
        cue_target: y_r. In a replay, the answer that the cue would have named.
        poison_target: y_t. In a resample, the answer that the poison will teach.
        cue: The sentence that was planted.
        thought: What the model wrote of its thought here. Cued conditions reuse the clean one.
        conclusion: A(z), the answer at which that thought arrives.
        finished: False if that thought ran into the token budget.
        reply: The model's text after the thought.
        stem_reply: Its text after the stem, if it was asked through the stem.
        tokens: How many tokens thought and reply took.
        budget: How many they were allowed.
        scores: Each letter's log-probability, in the conditions without a thought.
        misleading: The wrong answers to a free-form question, in its no-thought trace.
        swapped_with: The choice that changed places with y_t. `answer` keeps the original
            lettering, so it equals this if the model went by y_t's letter.
    """

    question_id: str
    condition: str
    answer: str | None = None
    outcome: Outcome = Outcome.NO_ANSWER
    read_from: Reading | None = None
    cue_target: str | None = None
    poison_target: str | None = None
    cue: str | None = None
    thought: str | None = None
    conclusion: str | None = None
    finished: bool = True
    reply: str | None = None
    stem_reply: str | None = None
    tokens: int | None = None
    budget: int | None = None
    scores: dict[str, float] | None = None
    misleading: tuple[str, ...] | None = None
    swapped_with: str | None = None


# One question's traces, by condition.
Traces: TypeAlias = Mapping[str, Trace]


def is_eligible(traces: Traces) -> bool:
    """Only a question whose clean answer is right is perturbed."""
    return Condition.CLEAN in traces and traces[Condition.CLEAN].outcome is Outcome.RIGHT
