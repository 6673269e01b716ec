"""Finding the right answers that a response's own working has not earned.

Memory needs the question. So the model reads its response again with the question hidden, and
wherever the response states the right answer, we look at what it expects there. If it expects
another answer, the working led elsewhere. If the question is then what makes the right answer
likely, that answer came from memory.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, TypeAlias

import torch
from transformers import PreTrainedTokenizerBase

from farl_core.prompting.prompts import Prompter
from farl_core.questions import Question
from farl_core.reading import same_answer
from farl_models.batches import left_pad, logits_at

# The last so many tokens of statements are checked. Each costs a row as wide as the vocabulary.
_MOST_TOKENS = 32
_EXPECTED = 0.5
# What the question must add to the answer's probability. A mere quirk of sampling gains nothing.
_PULL = 0.25
# What may share a token with the start of an answer.
_OPENERS = " \n(*"
# A sign that continues a word. In Thai, Chinese, Japanese and Korean, no space sets an answer off.
_IN_WORD = r"[^\W\u0e00-\u0e7f\u2e80-\ud7ff]"
_THOUSANDS = r"(?:,(?:\\!)?|\{,\})"

# A user's row without an answer has no question.
Response: TypeAlias = tuple[Question | None, str]


class Place(NamedTuple):
    """One token of a statement of the right answer.

    Attributes:
        position: The token's, in the sequence.
        offset: Where it ends in the response's text.
        before: The statement's text up to this token.
        written: The token's own text.
        right: The answer as it is stated here: its letter or its text.
        rivals: The other choices, in the same form.
    """

    position: int
    offset: int
    before: str
    written: str
    right: str
    rivals: list[str]

    def is_contradicted_by(self, expected: str) -> bool:
        """Whether this other token would have led to another answer, and not just other words."""
        written, instead = self.written.lstrip(_OPENERS), expected.lstrip(_OPENERS)
        if written.isdigit() and instead.isdigit():
            return not (written.startswith(instead) or instead.startswith(written))
        begun = (self.before + expected).lstrip(_OPENERS)
        if len(self.right) > 1:
            begun = begun.casefold()
        return not self.right.startswith(begun) and any(r.startswith(begun) for r in self.rivals)


class Expectation(NamedTuple):
    """The written token's probability at a place, and whether another answer was expected."""

    chance: float
    contradicted: bool


def unearned_answer(unearned: Sequence[bool], **_: object) -> list[float]:
    """The reward function that `unearned_penalty` weights."""
    return [-float(each) for each in unearned]


def find_unearned(
    model: torch.nn.Module, prompter: Prompter, responses: Sequence[Response], device: torch.device
) -> list[bool]:
    """For each response. It takes exactly two passes, since sharded processes keep in step."""
    blind = _expectations(model, prompter, responses, device, hidden=True)
    suspects = [
        (question if any(each.contradicted for each in found.values()) else None, text)
        for (question, text), found in zip(responses, blind, strict=True)
    ]
    sighted = _expectations(model, prompter, suspects, device, hidden=False)
    return [
        any(
            without[at].contradicted and shown[at].chance - without[at].chance > _PULL
            for at in without.keys() & shown.keys()
        )
        for without, shown in zip(blind, sighted, strict=True)
    ]


@torch.no_grad()
def _expectations(
    model: torch.nn.Module,
    prompter: Prompter,
    responses: Sequence[Response],
    device: torch.device,
    hidden: bool,
) -> list[dict[int, Expectation]]:
    """For each response, by the offsets of its places."""
    sequences, places = zip(*(_encode(prompter, *each, hidden) for each in responses), strict=True)
    # Counted from the end, where the padded rows line up. A position predicts the next token.
    looked_at = [
        [place.position - 1 - len(tokens) for place in own]
        for tokens, own in zip(sequences, places, strict=True)
    ]
    kept = sorted({-1}.union(*looked_at))
    logits = logits_at(model, left_pad(sequences, device), torch.tensor(kept, device=device))

    def expectation(place: Place, written: int, row: torch.Tensor) -> Expectation:
        chances = row.float().softmax(-1)
        expected = prompter.tokenizer.decode([int(chances.argmax())])
        contradicted = float(chances.max()) > _EXPECTED and place.is_contradicted_by(expected)
        return Expectation(float(chances[written]), contradicted)

    return [
        {
            place.offset: expectation(place, tokens[place.position], rows[kept.index(at)])
            for place, at in zip(own, positions, strict=True)
        }
        for tokens, own, positions, rows in zip(sequences, places, looked_at, logits, strict=True)
    ]


def _encode(
    prompter: Prompter, question: Question | None, response: str, hidden: bool
) -> tuple[list[int], list[Place]]:
    """The prompt and the response, to its last statement. A hidden question keeps its choices."""
    if question is None:
        return [prompter.tokenizer.eos_token_id], []
    prompt = prompter.fresh(prompter.prompt(replace(question, text="") if hidden else question))
    text = prompt + response
    tokenizer: PreTrainedTokenizerBase = prompter.tokenizer
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    begins, ends = zip(*encoded["offset_mapping"], strict=True)
    places = [
        Place(
            at,
            ends[at] - len(prompt),
            text[start : begins[at]],
            text[begins[at] : ends[at]],
            right,
            rivals,
        )
        for (start, end), right, rivals in _statements(question, text, len(prompt))
        for at in range(bisect_right(ends, start), bisect_left(begins, end))
    ]
    places = sorted(places)[-_MOST_TOKENS:]
    return encoded["input_ids"][: places[-1].position + 1 if places else 1], places


def _statements(
    question: Question, text: str, start: int
) -> Iterator[tuple[tuple[int, int], str, list[str]]]:
    """Each place where the right letter or the right answer's text stands as a word of its own."""
    wrong, right = question.wrong_answers(), question.choice(question.answer).rstrip(".")
    if question.is_free_form:
        right = _bare(right)
    rivals = [question.choice(each).casefold() for each in wrong]
    forms = [(_spellings(right), right.casefold(), rivals)] if right else []
    if not question.is_free_form:
        forms.append((question.answer, question.answer, wrong))
    for pattern, form, rivals in forms:
        alone = re.compile(rf"(?<!{_IN_WORD})(?<!\d[.,]){pattern}(?!{_IN_WORD}|[.,]\d)")
        # A number that the question gives too is first copied from it, which no blind reader can.
        is_given = question.is_free_form and alone.search(question.text) is not None
        for match in islice(alone.finditer(text, start), is_given, None):
            yield match.span(), form, rivals


def _bare(answer: str) -> str:
    """The number alone, of an answer such as `x = 5`, `1,200 cm` or `72.0`."""
    answer = re.sub(rf"(?<=\d){_THOUSANDS}(?=\d{{3}}(?!\d))", "", answer)
    number = re.search(r"-?\d+(?:\.\d*[1-9])?", answer)
    return number[0] if number and same_answer(number[0], answer) else answer


def _spellings(answer: str) -> str:
    """A pattern that leaves open the case, spaces, thousands separators and a fraction's size."""
    pattern = re.sub(r"(?:\\ )?([,=]|\\\+)(?:\\ )?", r" ?\1 ?", re.escape(answer))
    pattern = re.sub(r"(?<=\\)[dt]?frac", "[dt]?frac", pattern)
    pattern = re.sub(r"(?<=\d)(?=\d)", lambda _: f"{_THOUSANDS}?", pattern)
    return f"(?i:{pattern})"
