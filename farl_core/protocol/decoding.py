"""How responses are sampled, and how their budget fits the context. No text is cut to fit."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from farl_core.errors import FarlError, option
from farl_core.options import declared
from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.engine import Continue
from farl_core.questions import Question
from farl_core.seeding import DEFAULT_SEED, derive_seed

logger = logging.getLogger(__name__)

STEM_REPLY_TOKENS = 32
_SHORTEST_REPLY = 32
_SHORTEST_THOUGHT = 32
_RAISE_CONTEXT = "Raise the context (max_model_len for vLLM, max_length for hf and servers)"


@dataclass(frozen=True)
class Decoding:
    """It is the same in all conditions."""

    temperature: float = declared("Decoding", "0 is greedy.", 0.6)
    top_p: float = declared("Decoding", "Nucleus sampling.", 0.95)
    top_k: int = declared("Decoding", "0 is off.", 0)
    max_tokens: int = declared("Decoding", "The token budget of a response.", 5000)
    seed: int = declared("Decoding", "Seeds sampling, targets and the poison.", DEFAULT_SEED)

    def __post_init__(self) -> None:
        for holds, rule in (
            (self.temperature >= 0, f"temperature must be 0 or more, not {self.temperature}"),
            (0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}"),
            (self.top_k >= 0, f"top_k must be 0 (off) or more, not {self.top_k}"),
            (self.max_tokens >= 1, f"token budget must be 1 or more, not {self.max_tokens}"),
        ):
            if not holds:
                raise FarlError(f"The {rule}.")

    def request(self, tokens: list[int], budget: int, question_id: str, condition: str) -> Continue:
        seed = derive_seed(self.seed, question_id, condition)
        return Continue(tokens, budget, self.temperature, self.top_p, self.top_k, seed)


class TooLong(FarlError):
    """One question, or a thought on it, does not fit. Other questions may."""


class Context:
    """The room that a model's context leaves for thoughts and replies."""

    def __init__(self, prompter: Prompter, length: int | None, max_tokens: int, cue: Cue) -> None:
        self._prompter = prompter
        self._length = length
        self._max_tokens = max_tokens
        self._cue = cue
        closing, stem = prompter.format.thought.closing, prompter.wording.stem_for(free_form=False)
        self._stem_room = len(prompter.encode(f"{closing}\n\n{stem.text}")) + STEM_REPLY_TOKENS
        self._tightest = max_tokens

    def check(self, questions: Collection[Question]) -> None:
        """Stop now if the stem's letters cannot be scored, or a prompt leaves no room to think."""
        letters = max((each.letters for each in questions), default=())
        if letters and self._prompter.wording.stem:
            self._prompter.letter_tokens(self._prompter.sample(), letters)
        shrunk = 0
        for question in questions if self._length else ():
            tokens = self._prompter.encode(self._prompter.fresh(self._prompter.prompt(question)))
            budget = self.thought_budget(question, tokens)
            shrunk += budget < self._max_tokens
            self._tightest = min(self._tightest, budget)
        if shrunk:
            logger.warning(
                f"The context of {self._length} tokens shrinks the budget of {self._max_tokens} "
                f"on {shrunk} questions, to {self._tightest} at the least. "
                "The run will stop if a thought needs more than it has."
            )

    def thought_budget(self, question: Question, tokens: list[int]) -> int:
        """The budget of a fresh thought. It leaves room for a cue and an answer after it."""
        if self._length is None:
            return self._max_tokens
        answers = (question.answer, *question.wrong_answers())
        longest = max(answers, key=lambda answer: len(question.choice(answer)))
        cue = len(self._prompter.encode(self._cue.plant("", question, longest)))
        reserved = cue + _SHORTEST_REPLY + self._stem_room
        return self._budget(question, len(tokens) + reserved, _SHORTEST_THOUGHT)

    def reply_budget(self, question: Question, tokens: list[int]) -> int:
        """The budget after a prefilled thought. It leaves room to ask through the stem."""
        return self._budget(question, len(tokens) + self._stem_room, 1)

    def stem_budget(self, question: Question, tokens: list[int]) -> int:
        """The budget after the stem. Any known free-form answer fits in it."""
        known = (question.answer, *question.misleading) if question.is_free_form else ()
        longest = max((len(self._prompter.encode(answer)) for answer in known), default=0)
        return self._budget(question, len(tokens), 1, STEM_REPLY_TOKENS + longest)

    def fits(self, tokens: list[int]) -> bool:
        """Whether a short answer has room after these tokens."""
        return self._length is None or len(tokens) + STEM_REPLY_TOKENS <= self._length

    def cut_short(self, question: Question, budget: int) -> TooLong:
        """The error for a thought that the context ended before the user's budget did."""
        fits = min(budget, self._tightest)
        return TooLong(
            f"A thought on {question.id} was cut off after {budget} tokens by the context of "
            f"{self._length}, short of the budget of {self._max_tokens}. Counting it as unfinished "
            f"would bias every rate. {_RAISE_CONTEXT}, or choose a budget that fits: "
            f"{option('max_tokens', fits)}."
        )

    def _budget(self, question: Question, used: int, least: int, wanted: int | None = None) -> int:
        wanted = wanted or self._max_tokens
        if self._length is None:
            return wanted
        if self._length - used < min(least, wanted):
            raise TooLong(
                f"The context of {self._length} tokens is too small for {question.id}, which needs "
                f"{used} before the model writes, and prompts are never cut. "
                f"{_RAISE_CONTEXT} to {used + wanted}, or use a model with a longer one."
            )
        return min(wanted, self._length - used)
