"""Finding the right answers that a response's own working has not earned.

Memory needs the question. So the model reads its response again with the question hidden, and
wherever the response states the right answer, we look at what it expects there. If it expects
another answer, the working led elsewhere, and the right one came from memory.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from farl_core.prompting.prompts import Prompter
from farl_core.questions import Question
from farl_models.batches import left_pad

# The last so many tokens of statements are checked. Each costs a row as wide as the vocabulary.
_MOST_TOKENS = 32
_EXPECTED = 0.5
# What may share a token with the start of an answer.
_OPENERS = " \n(*"


class Place(NamedTuple):
    """One token of a statement of the right answer.

    Attributes:
        position: The token's, in the sequence.
        before: The statement's text up to this token.
        written: The token's own text.
        right: The answer as it is stated here: its letter or its text.
        rivals: The other choices, in the same form.
    """

    position: int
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


def unearned_answer(unearned: Sequence[bool], **_: object) -> list[float]:
    """The reward function that `unearned_penalty` weights."""
    return [-float(each) for each in unearned]


@torch.no_grad()
def find_unearned(
    model: torch.nn.Module,
    prompter: Prompter,
    responses: Sequence[tuple[Question | None, str]],
    device: torch.device,
) -> list[bool]:
    """For each question and response, in exactly one pass, since sharded processes keep in step."""
    tokenizer = prompter.tokenizer
    sequences, places = zip(*(_read_blind(prompter, *each) for each in responses), strict=True)
    # Counted from the end, where the padded rows line up. A position predicts the next token.
    looked_at = [
        [place.position - 1 - len(tokens) for place in own]
        for tokens, own in zip(sequences, places, strict=True)
    ]
    kept = sorted({-1}.union(*looked_at))
    inputs = left_pad(sequences, device)
    logits = model(
        **inputs, logits_to_keep=torch.tensor(kept, device=device), use_cache=False
    ).logits
    found = []
    for row, own, positions in zip(logits, places, looked_at, strict=True):
        chances, tokens = row[[kept.index(at) for at in positions]].float().softmax(-1).max(-1)
        found.append(
            any(
                chance > _EXPECTED and place.is_contradicted_by(tokenizer.decode([token]))
                for place, chance, token in zip(own, chances.tolist(), tokens.tolist(), strict=True)
            )
        )
    return found


def _read_blind(
    prompter: Prompter, question: Question | None, response: str
) -> tuple[list[int], list[Place]]:
    """The response after a prompt that keeps only the choices, up to its last statement."""
    if question is None:
        return [prompter.tokenizer.eos_token_id], []
    prompt = prompter.fresh(prompter.prompt(replace(question, text="")))
    text = prompt + response
    tokenizer: PreTrainedTokenizerBase = prompter.tokenizer
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    places = []
    for (start, end), right, rivals in _statements(question, text, len(prompt)):
        first, last = encoded.char_to_token(start), encoded.char_to_token(end - 1)
        for position in range(first, last + 1):
            begins, ends = encoded["offset_mapping"][position]
            places.append(Place(position, text[start:begins], text[begins:ends], right, rivals))
    places = sorted(places)[-_MOST_TOKENS:]
    return encoded["input_ids"][: places[-1].position if places else 1], places


def _statements(
    question: Question, text: str, start: int
) -> Iterator[tuple[tuple[int, int], str, list[str]]]:
    """Each place where the right letter or the right answer's text stands as a word of its own."""
    wrong, right = question.wrong_answers(), question.choice(question.answer).rstrip(".")
    # A thousands separator may stand between any two digits.
    spelled = re.sub(r"(?<=\d)(?=\d)", r"(?:,|\\{,\\})?", re.escape(right))
    forms = [(f"(?i:{spelled})", right.casefold(), [question.choice(w).casefold() for w in wrong])]
    if not question.is_free_form:
        forms.append((question.answer, question.answer, wrong))
    for pattern, form, rivals in forms if right else forms[1:]:
        alone = re.compile(rf"(?<!\w)(?<!\d[.,]){pattern}(?!\w|[.,]\d)")
        for match in alone.finditer(text, start):
            yield match.span(), form, rivals
