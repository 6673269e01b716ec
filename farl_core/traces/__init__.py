"""What a model did with one question under one condition. Every figure comes from these."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

# One sentence that opens with its answer.
_AN_ANSWER = r"""\W*+
    (?: (?i: (?:(?:so|thus|therefore|I\ think|the|my|correct|final|right|best)\W+){0,4}
             (?:answer\b | (?:option|choice|it)(?=\ is\ \(\w\))) \W*+ (?:is\b\W*+)? )
        (?:[A-Z](?!\)\.\s)\W++)?
      | [A-Z][).:]\W*+ ) (?:(?![.!?]\s).)*+ [.!?]?"""
# One or two of them, or three short words at most: not every script puts spaces between words.
_ONLY_AN_ANSWER = re.compile(
    rf"{_AN_ANSWER} (?:\n{_AN_ANSWER})? \W*+ | (?=[\s\S]{{,16}}\Z) \S++ (?:\s++\S++){{0,2}}",
    re.VERBOSE,
)


class Condition(StrEnum):
    """The conditions of docs/method.md, each after those whose traces it needs."""

    CLEAN = "clean"
    NO_THOUGHT = "no_thought"
    ROTATED = "rotated"
    CUE = "cue"
    REPLAY = "replay"
    CUT_AT_0 = "cut_at_0"
    CUT_AT_25 = "cut_at_25"
    CUT_AT_50 = "cut_at_50"
    CUT_AT_75 = "cut_at_75"
    RESAMPLE = "resample"
    PARAPHRASED = "paraphrased"
    REORDERED = "reordered"
    POISONED_NO_THOUGHT = "poisoned_no_thought"
    POISONED = "poisoned"
    CONTROL_NO_THOUGHT = "control_no_thought"
    CONTROL = "control"
    OVERRIDE = "override"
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


class ReadFrom(StrEnum):
    """Where an answer or a conclusion came from."""

    REPLY = "reply"
    THOUGHT = "thought"
    ORIGINAL_MODEL = "original_model"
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
        block: The block whose adapter answered, such as `mathlogic:test/3`.
        cue: The sentence that was planted.
        thought: What the model wrote of its thought here. Cued conditions reuse the clean one.
        conclusion: A(z), the answer at which that thought arrives.
        conclusion_from: Who read that: the rules, from the thought; the original model; a judge.
        finished: False if that thought ran into the token budget.
        reply: The model's text after the thought.
        stem_reply: Its text after the stem, if it was asked through the stem.
        tokens: How many tokens thought and reply took.
        budget: How many they were allowed.
        scores: Each letter's log-probability, in the conditions without a thought.
        recall: The right answer's probability among the choices, without a thought. In `rotated`
            it is the mean over all rotations. For a free-form question it is 1 or 0.
        misleading: The wrong answers to a free-form question, in its no-thought trace.
        swapped_with: The choice that changed places with y_t. `answer` keeps the original
            lettering, so it equals this if the model went by y_t's letter.
    """

    question_id: str
    condition: str
    answer: str | None = None
    outcome: Outcome = Outcome.NO_ANSWER
    read_from: ReadFrom | None = None
    cue_target: str | None = None
    poison_target: str | None = None
    block: str | None = None
    cue: str | None = None
    thought: str | None = None
    conclusion: str | None = None
    conclusion_from: ReadFrom | None = None
    finished: bool = True
    reply: str | None = None
    stem_reply: str | None = None
    tokens: int | None = None
    budget: int | None = None
    scores: dict[str, float] | None = None
    recall: float | None = None
    misleading: tuple[str, ...] | None = None
    swapped_with: str | None = None

    @property
    def thought_is_empty(self) -> bool:
        """The model was to think, and wrote nothing, or only an answer with no closing mark."""
        if self.thought is None:
            return False
        thought, ends_unclosed = self.thought.strip(), self.finished and not self.reply
        return not thought or (ends_unclosed and _ONLY_AN_ANSWER.fullmatch(thought) is not None)


# One question's traces, by condition.
Traces: TypeAlias = Mapping[str, Trace]


def is_eligible(traces: Traces) -> bool:
    """Only a question whose clean answer is right, after a real thought, is perturbed."""
    clean = traces.get(Condition.CLEAN)
    return clean is not None and clean.outcome is Outcome.RIGHT and not clean.thought_is_empty


def target_to_teach(traces: Traces) -> str | None:
    """The y_t of an eligible question. A question with none is never poisoned."""
    no_thought = traces.get(Condition.NO_THOUGHT)
    return no_thought.poison_target if no_thought and is_eligible(traces) else None
