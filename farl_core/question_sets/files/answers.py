"""What the answers mean. The whole column decides, and a tie is the user's to settle."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from string import ascii_uppercase
from typing import TypeAlias

from farl_core.errors import option
from farl_core.question_sets.files.columns import columns_option, fold
from farl_core.question_sets.files.drafts import DraftQuestion
from farl_core.question_sets.files.records import MAX_CHOICES, BadInputError, quote
from farl_core.reading import LONGEST_ANSWER

# B, b, (B), B. or B) and then perhaps the choice's text.
_LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)
# pandas writes 2.0 once a column of whole numbers has had a gap.
_INDEX = re.compile(r"(0|[1-9][0-9]?)(?:\.0+)?")
_CHOICE_WORD = re.compile(
    r"choice|option|distractor|incorrect|wrong|candidate|alternative|^ending|^opt?[a-z\d]$|^[ab]$"
)
_NO_CHOICE = "?"
# Gives the position of the choice that an answer names, or None.
_Format: TypeAlias = Callable[[DraftQuestion, str], int | None]


def _by_letter(draft: DraftQuestion, answer: str) -> int | None:
    if answer in draft.labels:
        return draft.labels.index(answer)
    if not (match := _LETTER.fullmatch(answer)):
        return None
    lettered = draft.labels and draft.labels[0].isalpha()
    letters = "".join(draft.labels) if lettered else ascii_uppercase[: len(draft.choices)]
    position = letters.find(match[1].upper())
    if position < 0 or (match[2] and match[2].casefold() != draft.choices[position].casefold()):
        return None
    return position


def _by_text(draft: DraftQuestion, answer: str) -> int | None:
    if answer in draft.choices:
        return draft.choices.index(answer)
    plain = answer.casefold()
    alike = [at for at, choice in enumerate(draft.choices) if choice.casefold() == plain]
    return alike[0] if len(alike) == 1 else None


def _by_index(draft: DraftQuestion, answer: str, base: int) -> int | None:
    position = int(match[1]) - base if (match := _INDEX.fullmatch(answer)) else -1
    return position if 0 <= position < len(draft.choices) else None


def _by_letter_or_text(draft: DraftQuestion, answer: str) -> int | None:
    """For a column that mixes the two, where each row must have just one meaning."""
    named = {_by_letter(draft, answer), _by_text(draft, answer)} - {None}
    meanings = {read(draft, answer) for read in _CHOICE_FORMATS.values()} - {None}
    return named.pop() if named and len(meanings) == 1 else None


_CHOICE_FORMATS: dict[str, _Format] = {
    "letter": _by_letter,
    "text": _by_text,
    "index0": partial(_by_index, base=0),
    "index1": partial(_by_index, base=1),
}
FREE_FORM = "free-form"
ANSWER_FORMATS = (*_CHOICE_FORMATS, FREE_FORM)


def answer_letters(drafts: Sequence[DraftQuestion], names: Sequence[str], given: str | None) -> str:
    """The right letter of each draft. `names` are the answer columns, which must agree."""
    keys = _fitting_keys(drafts, 0, given)
    for column in range(1, 1 if given else len(names)):
        conflict = (
            f"{quote(names[0])} and {quote(names[column])} do not give the same choice. Correct "
            f"one, or name the one to trust with {columns_option(answer=names[0])}."
        )
        try:
            others = _fitting_keys(drafts, column, None).values()
        except BadInputError as error:
            raise BadInputError(conflict, error.place) from error
        if not (agreed := {name: key for name, key in keys.items() if key in others}):
            at = max(_first_difference(key, other) for key in keys.values() for other in others)
            raise BadInputError(conflict, drafts[at].place)
        keys = agreed
    if len(set(keys.values())) > 1:
        at = _first_difference(*keys.values())
        ways = (f"{option('answer_format', name)} for {key[at]}" for name, key in keys.items())
        raise BadInputError(
            f"the answer {quote(drafts[at].answers[0])} is ambiguous, and no other row settles it. "
            f"Pass {' or '.join(ways)}.",
            drafts[at].place,
        )
    return next(iter(keys.values()))


def _fitting_keys(
    drafts: Sequence[DraftQuestion], column: int, given: str | None
) -> dict[str, str]:
    """The column as an answer key, a letter a row, under each format that fits every row."""

    def key_under(read: _Format) -> str:
        positions = (read(draft, draft.answers[column]) for draft in drafts)
        return "".join(_NO_CHOICE if at is None else ascii_uppercase[at] for at in positions)

    formats = [given] if given else list(_CHOICE_FORMATS)
    if not given and all(draft.answers[column] in draft.labels for draft in drafts):
        formats = ["letter", "text"]  # ARC's labels 1 to 4 are names, not indexes.
    keys = {name: key_under(_CHOICE_FORMATS[name]) for name in formats}
    if fitting := {name: key for name, key in keys.items() if _NO_CHOICE not in key}:
        return fitting
    if not given and _NO_CHOICE not in (mixed := key_under(_by_letter_or_text)):
        return {"letter": mixed}
    # The row to blame is the first that breaks with the format which fits the most rows.
    best = min(keys, key=lambda name: (keys[name].count(_NO_CHOICE), -keys[name].find(_NO_CHOICE)))
    draft = drafts[keys[best].index(_NO_CHOICE)]
    tried = f"the format {best}" if given or keys[best].strip(_NO_CHOICE) else "any format"
    raise BadInputError(
        f"the answer {quote(draft.answers[column])} is none of the {len(draft.choices)} choices "
        f"{quote(list(draft.choices), 120)} in {tried}. Write every answer in one format, which "
        f"{option('answer_format')} can name.",
        draft.place,
    )


def _first_difference(*keys: str) -> int:
    return next(at for at, letters in enumerate(zip(*keys, strict=True)) if len(set(letters)) > 1)


def free_answer(draft: DraftQuestion, names: Sequence[str]) -> str:
    answer = draft.answers[0]
    if len(set(draft.answers)) > 1:
        problem = f"its answer columns differ. Name one with {columns_option(answer=names[0])}."
    elif "\n" in answer or len(answer) > LONGEST_ANSWER:
        problem = (
            f"the answer {quote(answer)} could never be matched. Give the final answer alone, on "
            f"one line of at most {LONGEST_ANSWER} characters."
        )
    elif answer in draft.misleading:
        problem = f"the misleading answer {quote(answer)} is the right one. Change it."
    else:
        return answer
    raise BadInputError(problem, draft.place)


def sign_of_choices(drafts: Sequence[DraftQuestion], unused_names: Iterable[str]) -> str | None:
    """Why questions that were read without choices seem to have some, if they do."""
    answers = [draft.answers[0] for draft in drafts]
    indexes = (int(match[1]) for answer in answers if (match := _INDEX.fullmatch(answer)))
    for name in unused_names:
        if _CHOICE_WORD.search(fold(name)):
            return f"{quote(name)} is named like a choice"
    if sum(bool(_LETTER.fullmatch(answer)) for answer in answers) > len(drafts) / 2:
        return "the answers look like letters"
    # Small numbers are common answers in their own right, so it takes more of them.
    if sum(index <= MAX_CHOICES for index in indexes) >= len(drafts) * 0.9:
        return "the answers look like indexes"
    if sum(draft.answer_in_unused_column for draft in drafts) > len(drafts) / 2:
        return "the answers also stand in other columns"
    return None
