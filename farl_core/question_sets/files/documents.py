"""JSON and JSON Lines. The content tells which, since `datasets` saves lines as `.json`."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, TextIO

from farl_core.question_sets.files.cells import JSON
from farl_core.question_sets.files.layout import has_role, listed
from farl_core.question_sets.files.rows import BadInputError, Row, check_count, check_size

_ARRAY_START = re.compile(r"\s*+\[\s*+")
_AFTER_ITEM = re.compile(r"\s*+(?:,\s*+|(\])\s*+\Z)")


def json_rows(file: TextIO, columns: Mapping[str, str]) -> Iterator[Row]:
    top = list(islice(_lines(file), 2))
    if len(top) == 2 and top[0][1].startswith("{") and _is_json(top[0][1]):
        check_count(_lines(file))
        for number, line in _lines(file):
            yield Row.from_record(f"line {number}", _decode(line, number))
    elif top:
        del top  # One line may be the whole file.
        file.seek(0)
        text = file.read()
        if start := _ARRAY_START.match(text):
            check_count(_array_items(text, start.end()))
            for item, number, record in _array_items(text, start.end()):
                yield Row.from_record(f"item {item} (line {number})", record)
        else:
            records = _unwrap(_decode(text), columns)
            check_size(len(records))
            for item, record in enumerate(records, start=1):
                yield Row.from_record(f"item {item}", record)


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    file.seek(0)
    return ((number, text) for number, line in enumerate(file, start=1) if (text := line.strip()))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _decode(text: str, line: int | None = None) -> Any:
    try:
        return JSON.decode(text)
    except json.JSONDecodeError as error:
        raise _invalid(error, line) from error
    except BadInputError as error:
        error.place = f"line {line}" if line else None
        raise


def _invalid(error: json.JSONDecodeError, line: int | None = None) -> BadInputError:
    return BadInputError(
        f"this is not valid JSON ({error.msg}: column {error.colno}). The file must hold one "
        "array of objects, or one object a line.",
        f"line {line or error.lineno}",
    )


def _array_items(text: str, at: int) -> Iterator[tuple[int, int, Any]]:
    """Each item with its number and line. One at a time, so that they are never all in memory."""
    item, line, counted = 0, 1, 0
    if text.startswith("]", at):
        return
    try:
        while True:
            item, line, counted = item + 1, line + text.count("\n", counted, at), at
            record, at = JSON.raw_decode(text, at)
            yield item, line, record
            if not (after := _AFTER_ITEM.match(text, at)):
                raise json.JSONDecodeError("Expecting ',' or a last ']'", text, at)
            if after[1]:
                return
            at = after.end()
    except json.JSONDecodeError as error:
        raise _invalid(error) from error
    except BadInputError as error:
        error.place = f"item {item} (line {line})"
        raise


def _unwrap(document: Any, columns: Mapping[str, str]) -> list[Any]:
    """The records in an object: itself, its columns as pandas saves them, or its one list."""
    if not isinstance(document, dict):
        return [document]
    values = list(document.values())
    if has_role("question", list(document), columns):
        if all(isinstance(value, list) for value in values):
            values = [dict(enumerate(value)) for value in values]
        if not all(isinstance(value, dict) for value in values):
            return [document]
        if any(value.keys() != values[0].keys() for value in values):
            raise BadInputError("its columns differ in length. Save one object a question.")
        return [dict(zip(document, (v[key] for v in values), strict=True)) for key in values[0]]
    lists = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) > 1:
        raise BadInputError(f"it holds several lists: {listed(lists)}. Save one to a file.")
    if lists:
        return list(document[lists[0]])
    return values if all(isinstance(value, dict) for value in values) else [document]
