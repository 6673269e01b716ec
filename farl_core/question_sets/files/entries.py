"""One row as a question whose answer is still as the user wrote it."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from farl_core.question_sets.files.cells import as_collection, as_text
from farl_core.question_sets.files.layout import Layout, fold
from farl_core.question_sets.files.options import columns_option
from farl_core.question_sets.files.rows import MAX_CHOICES, BadInputError, Row, quote
from farl_core.seeding import derive_seed

_MMLU_PRO_WIDTH = 10
_MMLU_PRO_PADDING = "N/A"
_LETTERED = re.compile(r"\(?(?P<letter>[A-Za-z])(?:\) ?|[.:] )(?P<text>\S.*)", re.DOTALL)


class Entry(NamedTuple):
    """`labels` are the row's own names for its choices. `answers` has one per answer column."""

    place: str
    id: str
    text: str
    choices: tuple[str, ...]
    labels: tuple[str, ...]
    answers: tuple[str, ...]
    misleading: tuple[str, ...]
    paraphrase: str | None


def read_entry(row: Row, layout: Layout) -> Entry:
    text = "\n\n".join(filter(None, _texts(row, layout.question)))
    answers = tuple(_texts(row, layout.answer))
    row_id = "".join(_texts(row, layout.id))
    if not text:
        raise BadInputError("the question is empty. Fill it in, or delete the row.")
    if not all(answers):
        raise BadInputError("the answer is empty. Fill it in, or delete the row.")
    if layout.id and not row_id:
        raise BadInputError(f"the id is empty. Fill it in, or pass {columns_option(id='')}.")
    for at in layout.passages:
        if row.values[at]:
            question = row.names[layout.question[0]]
            raise BadInputError(
                f"the question may need its {quote(row.names[at])}. To show both, pass "
                f"{columns_option(question=f'{row.names[at]}+{question}')}. To leave it out, "
                f"map question={question}."
            )
    choices: Sequence[str] = ()
    labels: Sequence[str] = ()
    if layout.choices:
        choices, labels = _choices(row, layout)
        _check_choices(choices)
    elif layout.incorrect:
        choices = [answers[0], *_several(row, layout.incorrect)]
        _check_choices(choices)
        seed = derive_seed("choices", text, *sorted(choices))
        choices = sorted(choices, key=lambda choice: derive_seed(seed, choice))
    return Entry(
        place=row.place,
        id=row_id,
        text=text,
        choices=tuple(choices),
        labels=tuple(labels),
        answers=answers,
        misleading=tuple(_several(row, layout.misleading)),
        paraphrase="".join(_texts(row, layout.paraphrase)) or None,
    )


def _texts(row: Row, positions: tuple[int, ...]) -> list[str]:
    return [as_text(row.values[at]) for at in positions]


def _several(row: Row, positions: tuple[int, ...]) -> list[str]:
    """The texts in a series of columns, or in one column that holds a list or a single text."""
    values = [row.values[at] for at in positions]
    if len(values) == 1 and not row.names[positions[0]].rstrip()[-1:].isdigit():
        cell = values[0]
        # A cell in round or curly brackets is an answer, such as the point (1, 2).
        opening = str(cell).lstrip()[:2]
        if opening.startswith("[") and (items := as_collection(cell)) is not None:
            values = list(items)
        elif opening in ("['", '["'):
            raise BadInputError(f'{quote(cell)} is not a whole list. Write it as ["a", "b"].')
        elif _looks_like_several(as_text(cell), row.names[positions[0]]):
            raise BadInputError(
                f'{quote(cell)} may be one answer or several. Write a list, as ["a", "b"].'
            )
    return [text for text in map(as_text, values) if text]


def _looks_like_several(cell: str, column: str) -> bool:
    separators = "|;," if column.rstrip().lower().endswith("s") else "|;"
    return any(separator in cell for separator in separators)


def _choices(row: Row, layout: Layout) -> tuple[list[str], list[str]]:
    labels: list[str] = []
    if len(layout.choices) > 1:
        choices = _without_trailing("", _texts(row, layout.choices))
    else:
        cell = row.values[layout.choices[0]]
        collection = as_collection(cell)
        if collection is None:
            raise BadInputError(
                f'the choices are not a list: {quote(cell)}. Write them as ["one", "two"], or '
                "in columns A, B, C, ..."
            )
        if layout.labels:
            collection = {"text": collection, "label": as_collection(row.values[layout.labels[0]])}
        choices, labels = _labelled(collection)
    if len(choices) == _MMLU_PRO_WIDTH:
        choices = _without_trailing(_MMLU_PRO_PADDING, choices)
    return _without_own_letters(choices), labels[: len(choices)]


def _without_own_letters(choices: list[str]) -> list[str]:
    """Turns ["A) one", "B) two"] into the texts alone, since the prompt letters them."""
    found = [_LETTERED.fullmatch(choice) for choice in choices]
    letters = "".join(each["letter"].upper() for each in found if each)
    # Two could be names, such as A. Smith and B. Jones.
    if len(choices) > 2 and letters == ascii_uppercase[: len(choices)]:
        return [each["text"] for each in found if each]
    return choices


def _labelled(collection: list[Any] | dict[str, Any]) -> tuple[list[str], list[str]]:
    """The texts and labels of a plain list, of either of ARC's shapes, or of {"A": text, ...}."""
    fields: dict[str, Any]
    if isinstance(collection, list):
        if not collection or not all(isinstance(item, dict) for item in collection):
            return [as_text(item) for item in collection], []
        items = [{fold(key): value for key, value in item.items()} for item in collection]
        fields = {key: [item.get(key) for item in items] for key in ("text", "label")}
    else:
        fields = {fold(key): value for key, value in collection.items()}
    if "text" in fields:
        texts, marks = fields["text"], fields.get("label")
    else:
        keys = sorted(fields, key=lambda key: (len(key), key))
        texts = _without_trailing("", [as_text(fields[key]) for key in keys])
        marks = keys[: len(texts)]
    if isinstance(texts, list) and isinstance(marks, list):
        labels = [as_text(mark).upper() for mark in marks]
        short = all(len(label) == 1 or label.isdigit() for label in labels)
        if short and len(set(labels)) == len(labels) == len(texts):
            return [as_text(text) for text in texts], labels
    raise BadInputError(
        f"the choices {quote(collection)} need one text for each label, such as "
        '{"A": "one", "B": "two"}. A plain list will do too.'
    )


def _without_trailing(padding: str, texts: list[str]) -> list[str]:
    while texts and texts[-1] == padding:
        texts.pop()
    return texts


def _check_choices(choices: Sequence[str]) -> None:
    if len(choices) > MAX_CHOICES:
        raise BadInputError(f"it has {len(choices)} choices, and the limit is {MAX_CHOICES}.")
    if len(choices) < 2:
        raise BadInputError(f"a question needs two choices or more, and this has {len(choices)}.")
    if "" in choices:
        raise BadInputError(
            f"choice {choices.index('') + 1} of {len(choices)} is empty. Fill it in or remove it. "
            "(pandas empties cells such as None and NA unless it has keep_default_na=False.)"
        )
