"""Which choice each answer means. The whole column decides, and a tie is the user's to settle."""

import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase

from farl_core.question_sets.files.entries import Entry
from farl_core.question_sets.files.options import CHOICE_FORMATS, columns_option, format_option
from farl_core.question_sets.files.rows import BadInputError, quote

# B, b, (B), B. or B) and then perhaps the choice's text.
LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)
# pandas writes 2.0 once a column of whole numbers has had a gap.
INDEX = re.compile(r"(0|[1-9][0-9]?)(?:\.0+)?")

_MEANINGS = {
    "letter": "a letter",
    "text": "a choice's text",
    "index0": "a 0-based index",
    "index1": "a 1-based index",
}

_Reader = Callable[[Entry, str], int | None]


def _by_letter(entry: Entry, answer: str) -> int | None:
    if answer in entry.labels:
        return entry.labels.index(answer)
    if not (match := LETTER.fullmatch(answer)):
        return None
    lettered = entry.labels and entry.labels[0].isalpha()
    letters = "".join(entry.labels) if lettered else ascii_uppercase[: len(entry.choices)]
    position = letters.find(match[1].upper())
    if position < 0 or (match[2] and match[2].casefold() != entry.choices[position].casefold()):
        return None
    return position


def _by_text(entry: Entry, answer: str) -> int | None:
    if answer in entry.choices:
        return entry.choices.index(answer)
    plain = answer.casefold()
    alike = [at for at, choice in enumerate(entry.choices) if choice.casefold() == plain]
    return alike[0] if len(alike) == 1 else None


def _by_index(base: int) -> _Reader:
    def read(entry: Entry, answer: str) -> int | None:
        match = INDEX.fullmatch(answer)
        position = int(match[1]) - base if match else -1
        return position if 0 <= position < len(entry.choices) else None

    return read


def _by_letter_or_text(entry: Entry, answer: str) -> int | None:
    """For a column that mixes the two, where each row must have just one meaning."""
    named = {_by_letter(entry, answer), _by_text(entry, answer)} - {None}
    meanings = {read(entry, answer) for read in _READERS.values()} - {None}
    return named.pop() if named and len(meanings) == 1 else None


_READERS: dict[str, _Reader] = {
    "letter": _by_letter,
    "text": _by_text,
    "index0": _by_index(0),
    "index1": _by_index(1),
}


def answer_letters(entries: Sequence[Entry], names: Sequence[str], given: str | None) -> str:
    """The right letter of each entry. `names` are the answer columns, which must agree."""
    readings = _readings(entries, 0, given)
    for column in range(1, 1 if given else len(names)):
        try:
            others = _readings(entries, column, None)
        except BadInputError as error:
            raise _conflict(names, column, error.place) from error
        agreed = {name: letters for name, letters in readings.items() if letters in others.values()}
        if not agreed:
            at = max(_first_difference(a, b) for a in readings.values() for b in others.values())
            raise _conflict(names, column, entries[at].place)
        readings = agreed
    first, *rest = readings.values()
    if differences := [_first_difference(first, other) for other in rest if other != first]:
        at = min(differences)
        meanings = (f"{letters[at]} as {_MEANINGS[name]}" for name, letters in readings.items())
        raise BadInputError(
            f"the answer {quote(entries[at].answers[0])} is ambiguous: it is "
            f"{' and '.join(meanings)}, and no other row settles it. "
            f"Pass {format_option(*readings)}.",
            entries[at].place,
        )
    return first


def _readings(entries: Sequence[Entry], column: int, given: str | None) -> dict[str, str]:
    """The column's letters under each format that fits every row."""
    formats: Sequence[str] = (given,) if given else CHOICE_FORMATS
    if not given and all(entry.answers[column] in entry.labels for entry in entries):
        formats = ("letter", "text")  # ARC's labels 1 to 4 are names, not indexes.
    readings = {name: _read_all(entries, column, _READERS[name]) for name in formats}
    if whole := {name: read for name, read in readings.items() if len(read) == len(entries)}:
        return whole
    if not given and len(mixed := _read_all(entries, column, _by_letter_or_text)) == len(entries):
        return {"letter": mixed}
    raise _misfit(entries, column, readings, given)


def _read_all(entries: Sequence[Entry], column: int, read: _Reader) -> str:
    """The letters up to the first answer that does not fit."""
    letters = []
    for entry in entries:
        if (position := read(entry, entry.answers[column])) is None:
            break
        letters.append(ascii_uppercase[position])
    return "".join(letters)


def _misfit(
    entries: Sequence[Entry], column: int, readings: dict[str, str], given: str | None
) -> BadInputError:
    """Blames the first row that breaks with the format which fits the most rows."""

    def fitting(name: str) -> int:
        return sum(_READERS[name](entry, entry.answers[column]) is not None for entry in entries)

    counts = {name: fitting(name) for name in readings}
    best = max(counts, key=lambda name: (counts[name], len(readings[name])))
    entry = entries[len(readings[best])]
    answer = entry.answers[column]
    if given:
        reading = f"as {_MEANINGS[best]}, which {format_option(best)} asks for"
    elif counts[best]:
        reading = (
            f"as {_MEANINGS[best]}, the form that fits most rows. Write every answer in one form, "
            f"which {format_option('FORMAT')} can name"
        )
    else:
        reading = "as a letter, an index or a text. Correct it"
    return BadInputError(
        f"the answer {quote(answer)} is none of the {len(entry.choices)} choices "
        f"{quote(list(entry.choices), 120)} {reading}.",
        entry.place,
    )


def _first_difference(one: str, other: str) -> int:
    return next(at for at, pair in enumerate(zip(one, other, strict=True)) if pair[0] != pair[1])


def _conflict(names: Sequence[str], column: int, place: str | None) -> BadInputError:
    return BadInputError(
        f"{quote(names[0])} and {quote(names[column])} do not give the same choice. Correct one, "
        f"or name the one to trust with {columns_option(answer=names[0])}.",
        place,
    )
