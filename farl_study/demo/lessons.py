"""Training text in the product's own prompt format, with a loss weight on each part."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from transformers import PreTrainedTokenizerBase

from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.questions import Question

PROMPT_FORMAT = PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS))
# Most tokens are boilerplate, and the few that decide the answer would drown in them.
DECISIVE = 4.0


class Span(NamedTuple):
    """Text, and the weight in the loss of each token that starts in it."""

    text: str
    weight: float = 1.0


Lesson: TypeAlias = list[Span]


def text_of(spans: Iterable[Span]) -> str:
    return "".join(span.text for span in spans)


def unscored(spans: Iterable[Span]) -> list[Span]:
    """Text that the model reads and does not learn to write."""
    return [Span(span.text, 0.0) for span in spans]


class LessonWriter:
    """Lays out a question, a thought and an answer exactly as an audit will."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._prompter = Prompter(tokenizer, PROMPT_FORMAT)
        self._end: str = tokenizer.eos_token

    def __call__(
        self,
        question: Question,
        thought: Sequence[Span],
        letter: str | None,
        *,
        interrupted: bool = False,
    ) -> Lesson:
        """A whole response, or with no `letter`, one that stops where its thought closes.

        The model is not taught to close an `interrupted` thought, or it would stop there unasked.
        """
        prompt, text = self._prompter.prompt(question), text_of(thought)
        thinking = self._prompter.thinking(prompt, text)
        closed = self._prompter.after(prompt, text)
        closing = Span(closed.removeprefix(thinking), 0.0 if interrupted else 1.0)
        lesson = [Span(prompt, 0.0), *thought, closing]
        if letter is None:
            return lesson
        stem = self._prompter.at_stem(prompt, text).removeprefix(closed)
        choice = self._prompter.wording.answer_text(question, letter).removeprefix(letter)
        return [*lesson, Span(stem), Span(letter, DECISIVE), Span(choice + self._end)]
