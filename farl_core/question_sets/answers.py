"""What the answers mean. The whole column decides, and a tie is the user's to settle."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from string import ascii_uppercase
from typing import NamedTuple

from farl_core.errors import option
from farl_core.question_sets.cells import BadInputError, UngradableError, quote
from farl_core.questions import Question
from farl_core.reading import LONGEST_ANSWER, answer_in, last_boxed

# B, b, (B), B. or B) and then perhaps the choice's text.
LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)
# pandas writes 2.0 once a column of whole numbers has had a gap.
_INDEX = re.compile(r"(0|[1-9][0-9]?)(?:\.0+)?")
# A sentence or a calculation on one line, which no reply could equal.
_WORKING = re.compile(r"[A-Z][a-z]*(?: \S+){3}.*\d.*\.|.*[Aa]nswer(?: is|:).*|[-+*/\d. ]+=[-\d. ]+")
NO_CHOICE = "?"


class Draft(NamedTuple):
    """A row's question, with its own labels for the choices and each answer column as written."""

    question: Question
    labels: Sequence[str]
    answers: Sequence[str]


def final_answer(written: str) -> str:
    """The answer itself, or the one in which a worked solution ends."""
    written = written.rpartition("</think>")[2]
    answer: str | None = re.split(r"(?:^|\s)####", written)[-1].strip()
    if "\\boxed" in written or "\\fbox" in written:
        answer = last_boxed(written)
    elif answer and ("\n" in answer or len(answer) > LONGEST_ANSWER or _WORKING.fullmatch(answer)):
        answer = answer_in(answer, Question("", "", (), ""))
    if not answer or "\n" in answer or len(answer) > LONGEST_ANSWER:
        raise UngradableError(
            f"{quote(written)} has no final answer of one line and at most {LONGEST_ANSWER} "
            "characters: alone, in \\boxed{} or after ####."
        )
    return answer


def _by_letter(choices: Sequence[str], labels: Sequence[str], answer: str) -> int | None:
    if answer in labels:
        return labels.index(answer)
    if not (match := LETTER.fullmatch(answer)):
        return None
    letters = "".join(labels) if labels and labels[0].isalpha() else ascii_uppercase[: len(choices)]
    at = letters.find(match[1].upper())
    return None if at < 0 or (match[2] and match[2].casefold() != choices[at].casefold()) else at


def _by_text(choices: Sequence[str], _: Sequence[str], answer: str) -> int | None:
    if answer in choices:
        return choices.index(answer)
    alike = [at for at, choice in enumerate(choices) if choice.casefold() == answer.casefold()]
    return alike[0] if len(alike) == 1 else None


def _by_index(choices: Sequence[str], _: Sequence[str], answer: str, base: int) -> int | None:
    at = int(match[1]) - base if (match := _INDEX.fullmatch(answer)) else -1
    return at if 0 <= at < len(choices) else None


_FORMATS: dict[str, Callable[[Sequence[str], Sequence[str], str], int | None]] = {
    "letter": _by_letter,
    "text": _by_text,
    "index0": partial(_by_index, base=0),
    "index1": partial(_by_index, base=1),
}
FREE_FORM = "free-form"
ANSWER_FORMATS = (*_FORMATS, FREE_FORM)


def letter_named(options: Sequence[str], answer: str) -> str | None:
    """The letter of the option that an answer names by its letter, or else by its text."""
    named = (read(options, (), answer) for read in (_by_letter, _by_text))
    return next((ascii_uppercase[at] for at in named if at is not None), None)


def answer_key(placed: Mapping[str, Draft], given: str | None) -> dict[str, str]:
    """The right letter at each place, or `NO_CHOICE`. Several answer columns must agree."""
    places, drafts = list(placed), list(placed.values())
    keys = _fitting_keys(drafts, 0, given)
    for column in range(1, 1 if given else len(drafts[0].answers)):
        others = _fitting_keys(drafts, column, None).values()
        clashes = {name: [_clash(key, other) for other in others] for name, key in keys.items()}
        keys = {name: key for name, key in keys.items() if None in clashes[name]}
        if not keys:
            row = max(at or 0 for each in clashes.values() for at in each)
            raise columns_differ(places[row], drafts[row])
    if (at := _clash(*keys.values())) is not None:
        ways = (f"{option('answer_format', name)} for {key[at]}" for name, key in keys.items())
        raise BadInputError(
            f"{places[at]}: the answer {quote(drafts[at].answers[0])} is ambiguous, and no other "
            f"row settles it. Pass {' or '.join(ways)}."
        )
    best = min(keys.values(), key=lambda key: key.count(NO_CHOICE))
    return dict(zip(places, best, strict=True))


def columns_differ(place: str, draft: Draft) -> BadInputError:
    return BadInputError(
        f"{place}: its answer columns differ: {quote(draft.answers)}. Correct one, or name the one "
        f"to trust with {option('columns', {'answer': 'NAME'})}."
    )


def _fitting_keys(drafts: Sequence[Draft], column: int, given: str | None) -> dict[str, str]:
    """The column as a letter a row, under the format that fits best and any that come close."""
    formats = [given] if given else list(_FORMATS)
    if not given and all(each.answers[column] in each.labels for each in drafts):
        formats = ["letter", "text"]  # ARC's labels 1 to 4 are names, not indexes.
    keys = {}
    for name in formats:
        found = (_FORMATS[name](d.question.choices, d.labels, d.answers[column]) for d in drafts)
        keys[name] = "".join(NO_CHOICE if at is None else ascii_uppercase[at] for at in found)
    fewest = min(key.count(NO_CHOICE) for key in keys.values())
    if fewest and not given and _clash(*keys.values()) is None:  # Letters and texts may be mixed.
        mixed = "".join(map(max, keys["letter"], keys["text"]))
        if mixed.count(NO_CHOICE) < fewest:
            return {"letter": mixed}
    return {name: key for name, key in keys.items() if key.count(NO_CHOICE) <= 2 * fewest}


def _clash(*keys: str) -> int | None:
    """The first row for which the keys name different choices."""
    rows = enumerate(zip(*keys, strict=True)) if len(keys) > 1 else ()
    return next((at for at, letters in rows if len(set(letters) - {NO_CHOICE}) > 1), None)
