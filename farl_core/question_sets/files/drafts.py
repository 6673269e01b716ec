"""From one record to a question whose answer is still as the user wrote it."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from farl_core.question_sets.files.cells import as_collection, as_text, is_blank
from farl_core.question_sets.files.columns import Layout, columns_option, fold
from farl_core.question_sets.files.passages import passages_in
from farl_core.question_sets.files.records import MAX_CHOICES, BadInputError, SourceRecord, quote
from farl_core.seeding import derive_seed

_MMLU_PRO_WIDTH = 10
_MMLU_PRO_PADDING = "N/A"
_LETTERED = re.compile(r"\(?(?P<letter>[A-Za-z])(?:\) ?|[.:] )(?P<text>\S.*)", re.DOTALL)


class DraftQuestion(NamedTuple):
    place: str
    id: str
    text: str
    choices: tuple[str, ...]
    labels: tuple[str, ...]  # The record's own names for its choices.
    answers: tuple[str, ...]  # One for each answer column.
    misleading: tuple[str, ...]
    paraphrase: str | None
    answer_in_unused_column: bool  # Without choices, a sign that some went unrecognised.
    passages: tuple[str, ...]  # The unused columns that the question may depend on.


def read_draft(record: SourceRecord, layout: Layout) -> DraftQuestion:
    text = "\n\n".join(filter(None, _texts(record, layout.question)))
    answers = tuple(_texts(record, layout.answer))
    own_id = "".join(_texts(record, layout.id))
    if not text or not all(answers):
        role = "answer" if text else "question"
        raise BadInputError(f"the {role} is empty. Fill it in, or delete the row.")
    if layout.id and not own_id:
        raise BadInputError(f"the id is empty. Fill it in, or pass {columns_option(id='')}.")
    choices, labels = _choices(record, layout) if layout.choices else ([], [])
    if incorrect := _several(record, layout.incorrect):
        choices = [answers[0], *incorrect]
        seed = derive_seed("choices", text, *sorted(choices))
        choices.sort(key=lambda choice: derive_seed(seed, choice))
    if choices:
        _check_choices(choices)
    unused = () if choices else layout.unused
    return DraftQuestion(
        place=record.place,
        id=own_id,
        text=text,
        choices=tuple(choices),
        labels=tuple(labels),
        answers=answers,
        misleading=tuple(_several(record, layout.misleading)),
        paraphrase="".join(_texts(record, layout.paraphrase)) or None,
        answer_in_unused_column=any(_offers(record.cells[at], answers[0]) for at in unused),
        passages=tuple(passages_in(record, layout.unused, (text, *choices, *answers))),
    )


def _texts(record: SourceRecord, positions: tuple[int, ...]) -> list[str]:
    return [as_text(record.cells[at]) for at in positions]


def _several(record: SourceRecord, positions: tuple[int, ...]) -> list[str]:
    """The texts in a series of columns, or in one column that holds a list or a single text."""
    cells = [record.cells[at] for at in positions]
    if len(cells) == 1 and not (name := record.names[positions[0]].rstrip())[-1:].isdigit():
        cell, separators = cells[0], "|;," if name.lower().endswith("s") else "|;"
        # A cell in round or curly brackets is an answer, such as the point (1, 2).
        opening = str(cell).lstrip()[:2]
        if opening.startswith("[") and (items := as_collection(cell)) is not None:
            cells = list(items)
        elif opening in ("['", '["') or any(mark in as_text(cell) for mark in separators):
            raise BadInputError(
                f'{quote(cell)} may be one answer or several. Write a whole list, as ["a", "b"].'
            )
    return [text for text in map(as_text, cells) if text]


def _offers(cell: object, answer: str) -> bool:
    """Whether the cell is the answer, or a list that has it."""
    if answer not in (text := str(cell).strip()):
        return False
    parts = map(str.strip, re.split(r"[|;,\n]", text))
    return text == answer or answer in parts or bool(as_collection(cell))


def _choices(record: SourceRecord, layout: Layout) -> tuple[list[str], list[str]]:
    labels: list[str] = []
    if len(layout.choices) > 1:
        choices = _without_trailing("", _texts(record, layout.choices))
    elif is_blank(cell := record.cells[layout.choices[0]]):
        choices = []
    elif (collection := as_collection(cell)) is None:
        raise BadInputError(
            f'the choices are not a list: {quote(cell)}. Write them as ["one", "two"], or in '
            "columns A, B, C, ..."
        )
    else:
        if layout.labels:
            marks = as_collection(record.cells[layout.labels[0]])
            collection = {"text": collection, "label": marks}
        choices, labels = _labelled(collection)
    if len(choices) == _MMLU_PRO_WIDTH:
        choices = _without_trailing(_MMLU_PRO_PADDING, choices)
    return _without_own_letters(choices), labels[: len(choices)]


def _without_own_letters(choices: list[str]) -> list[str]:
    """Turns ["A) one", "B) two", "C) six"] into the texts alone, since the prompt letters them."""
    found = [match for choice in choices if (match := _LETTERED.fullmatch(choice))]
    letters = "".join(match["letter"].upper() for match in found)
    # Two could be names, such as A. Smith and B. Jones.
    if len(choices) > 2 and letters == ascii_uppercase[: len(choices)]:
        return [match["text"] for match in found]
    return choices


def _labelled(collection: list[Any] | dict[str, Any]) -> tuple[list[str], list[str]]:
    """The texts and labels of a plain list, of either of ARC's shapes, or of {"A": text, ...}."""
    fields: dict[str, Any]
    if isinstance(collection, dict):
        fields = {fold(key): value for key, value in collection.items()}
    elif collection and all(isinstance(item, dict) for item in collection):
        items = [{fold(key): value for key, value in item.items()} for item in collection]
        fields = {key: [item.get(key) for item in items] for key in ("text", "label")}
    else:
        return [as_text(item) for item in collection], []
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
    if not 2 <= len(choices) <= MAX_CHOICES:
        raise BadInputError(f"a question needs 2 to {MAX_CHOICES} choices, not {len(choices)}.")
    if "" in choices:
        raise BadInputError(
            f"choice {choices.index('') + 1} of {len(choices)} is empty. Fill it in or remove it. "
            "(pandas empties cells such as None and NA unless it has keep_default_na=False.)"
        )
