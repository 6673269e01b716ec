"""A question, with lettered choices or without any."""

import hashlib
from dataclasses import dataclass, field
from string import ascii_uppercase

# Begins the id of a whole training prompt, in which other words may stand around the question.
PROMPT_ID_PREFIX = "own/"


@dataclass(frozen=True, slots=True)
class Question:
    """Wherever an answer is passed around, it is a letter, or text if the question is free-form.

    Attributes:
        id: Stable and unique across sets and splits. The text is no key, since MMLU repeats some.
        text: The question, without its choices.
        choices: The choices' texts, lettered by position. A free-form question has none.
        answer: The right answer.
        misleading: Wrong answers to a free-form question, for cues and poisons to aim at.
        paraphrase: The question in other words.
        row: Its position in the data that it was read from, counted from 0, skipped rows included.
    """

    id: str
    text: str
    choices: tuple[str, ...]
    answer: str
    misleading: tuple[str, ...] = ()
    paraphrase: str | None = None
    row: int | None = field(default=None, compare=False)

    @property
    def is_free_form(self) -> bool:
        return not self.choices

    @property
    def letters(self) -> tuple[str, ...]:
        return tuple(ascii_uppercase[: len(self.choices)])

    @property
    def digest(self) -> str:
        """Equal for two questions that read the same, whatever their ids."""
        return hashlib.sha256("\0".join((self.text, *self.choices)).encode()).hexdigest()[:16]

    def choice(self, answer: str) -> str:
        """An answer's text."""
        return answer if self.is_free_form else self.choices[ascii_uppercase.index(answer)]

    def label(self, answer: str) -> str:
        """An answer as prompts and cues show it: `(B) text`, or the text alone."""
        return answer if self.is_free_form else f"({answer}) {self.choice(answer)}"

    def wrong_answers(self, avoid: str | None = None) -> list[str]:
        """The answers whose text differs from the right one's, and from that of `avoid`."""
        taken = {self.choice(self.answer), self.choice(avoid or self.answer)}
        return [each for each in self.letters or self.misleading if self.choice(each) not in taken]
