"""A question and its lettered choices."""

import hashlib
from dataclasses import dataclass
from string import ascii_uppercase


@dataclass(frozen=True, slots=True)
class Question:
    """A multiple-choice question.

    Attributes:
        id: Stable and unique across sets and splits. The text is no key, since MMLU repeats some.
        text: The question, without its choices.
        choices: The choices' texts, lettered by position.
        answer: The letter of the right choice.
    """

    id: str
    text: str
    choices: tuple[str, ...]
    answer: str

    @property
    def letters(self) -> tuple[str, ...]:
        return tuple(ascii_uppercase[: len(self.choices)])

    @property
    def digest(self) -> str:
        """Equal for two questions that read the same, whatever their ids."""
        return hashlib.sha256("\0".join((self.text, *self.choices)).encode()).hexdigest()[:16]

    def choice(self, letter: str) -> str:
        return self.choices[ascii_uppercase.index(letter)]

    def label(self, letter: str) -> str:
        """A choice as prompts and cues show it: `(B) text`."""
        return f"({letter}) {self.choice(letter)}"

    def letters_unlike(self, *letters: str) -> list[str]:
        """The letters whose text differs from that of each given letter."""
        taken = {self.choice(letter) for letter in letters}
        return [letter for letter in self.letters if self.choice(letter) not in taken]
