"""How a question is put to the model, and the stem: the words that lead up to its answer."""

import re
from dataclasses import dataclass
from typing import NamedTuple
from unicodedata import east_asian_width

from farl_core.questions import Question

STEM = "The correct answer is ("
PLACEHOLDER = "X"
_CLOSING_BRACKETS = dict(zip("([{\uff08\u3010\u300c", ")]}\uff09\u3011\u300d", strict=True))
_COLONS = {"(": ":", "\uff08": "\uff1a"}


class Stem(NamedTuple):
    """The text before an answer, and the bracket or tag that closes the answer, if any."""

    text: str
    closing: str

    def completion(self, answer: str) -> str:
        return gap_after(self.text) + answer + self.closing


def gap_after(stem: str) -> str:
    """The space before an answer. Tokenizers join it to the answer, so no stem ends in it."""
    last = stem[-1]
    return "" if last in (*_CLOSING_BRACKETS, ">", "\n") or east_asian_width(last) in "WF" else " "


@dataclass(frozen=True)
class Wording:
    """The user's `prompt` and `stem`, as `PromptOptions` describes them. None stands for ours."""

    prompt: str | None = None
    stem: str | None = None

    def stem_for(self, free_form: bool) -> Stem:
        """A round bracket is for a letter. Before a free-form answer it becomes a colon."""
        text = (self.stem or STEM).rstrip(" ")
        if free_form and (colon := _COLONS.get(text[-1])):
            text = text[:-1].rstrip(" :\uff1a") + colon
        tag = re.search(r"<(\w+)>\Z", text)
        return Stem(text, f"</{tag[1]}>" if tag else _CLOSING_BRACKETS.get(text[-1], ""))

    def answer_text(self, question: Question, answer: str) -> str:
        """What follows the stem, such as `B) text`, or a free-form answer and a newline."""
        stem = self.stem_for(question.is_free_form)
        if question.is_free_form:
            return f"{stem.completion(answer)}\n"
        repeats_choice = stem.text[-1] in _COLONS
        return stem.completion(answer) + (f" {question.choice(answer)}" if repeats_choice else "")

    def ask(self, question: Question) -> str:
        """The user's message. Choices follow the question unless the prompt gives them a place."""
        prompt = self.prompt or f"{{question}}\n\n{self._request(question)}"
        if question.is_free_form:
            prompt = re.sub(r"\s*\{choices\}", "", prompt)
        elif "{choices}" not in prompt:
            prompt = prompt.replace("{question}", "{question}\n\n{choices}", 1)
        parts = {
            "{question}": question.text,
            "{choices}": "\n".join(map(question.label, question.letters)),
            "{letters}": ", ".join(question.letters),
        }
        # Not str.format: a prompt may hold LaTeX braces.
        return re.sub(r"\{\w+\}", lambda name: parts.get(name[0], name[0]), prompt)

    def _request(self, question: Question) -> str:
        stem, letters = self.stem_for(question.is_free_form), question.letters
        form = stem.text + stem.completion(PLACEHOLDER)
        kind = f"{', '.join(letters[:-1])} or {letters[-1]}" if letters else "your answer, in brief"
        return f'Think, then end with "{form}", where {PLACEHOLDER} is {kind}.'
