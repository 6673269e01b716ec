"""From a path or a hub id to records."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from farl_core.question_sets.files.cells import JSON
from farl_core.question_sets.files.columns import has_role
from farl_core.question_sets.files.records import (
    BadInputError,
    SourceRecord,
    check_size,
    listed,
    quote,
)
from farl_core.question_sets.files.tables import table_records
from farl_core.question_sets.files.tasks import TASK_PREFIX
from farl_core.question_sets.hub import load_hub_rows

_TABLES = (".csv", ".tsv", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_SAVE_AS_UTF8 = 'In Excel, save as "CSV UTF-8"'
_HUB_ID = re.compile(r"(?P<dataset>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<config>[^:/]+))?")
_EXTENSION = re.compile(r"\.(?:[a-z]{3,7}|gz)$", re.IGNORECASE)
_ONE_OBJECT_A_LINE = re.compile(r"\s*+\{.*\}[ \t]*+\n\s*+\{")
_BEFORE_ITEM = re.compile(r"\s*+[\[,]\s*+")


def is_question_file(source: str) -> bool:
    """Whether `source` is a path, a hub id or a task. A set's name has no slash and no dot."""
    return source.startswith(TASK_PREFIX) or any(mark in source for mark in "/\\.")


def source_records(
    source: str, split: str | None, columns: Mapping[str, str]
) -> Iterator[SourceRecord]:
    if hub := _as_hub_id(source):
        dataset: Any = load_hub_rows(hub["dataset"], hub["config"], split or "test")
        yield from numbered_records(dataset, len(dataset))
        return
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.exists():
        raise BadInputError(f"no such file. Looked for {path.absolute()}.")
    if path.is_dir():
        raise BadInputError("this is a folder. Name one file in it.")
    if split is not None:
        raise BadInputError(f"a file has no splits, so it has no {split!r}. Leave the split out.")
    if suffix not in (suffixes := (*_TABLES, *_JSON, ".parquet")):
        raise BadInputError(f"its name must end in one of {', '.join(suffixes)}. {_SAVE_AS_UTF8}.")
    try:
        if suffix == ".parquet":
            yield from _parquet_records(path)
        else:
            with path.open(encoding="utf-8-sig") as file:
                yield from (table_records if suffix in _TABLES else _json_records)(file, columns)
    except UnicodeDecodeError as error:
        raise BadInputError(f"its encoding must be UTF-8. {_SAVE_AS_UTF8}.") from error
    except OSError as error:
        raise BadInputError(f"it could not be read: {error.strerror or error}.") from error


def _as_hub_id(source: str) -> re.Match[str] | None:
    """What has a file's extension or starts with a folder that exists is a path, maybe mistyped."""
    hub = _HUB_ID.fullmatch(source)
    if not hub or Path(source).exists() or _EXTENSION.search(hub["dataset"]):
        return None
    return hub if hub["config"] or not Path(hub["owner"]).is_dir() else None


def _parquet_records(path: Path) -> Iterator[SourceRecord]:
    import pyarrow.parquet  # Slow to import, and no other format needs it.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(4096) for row in batch.to_pylist())
            yield from numbered_records(rows, file.metadata.num_rows)
    except pyarrow.ArrowException as error:
        raise BadInputError(f"it is not a whole Parquet file: {error}") from error


def numbered_records(rows: Iterable[object], count: int) -> Iterator[SourceRecord]:
    """People count rows from 1, and pandas and the hub's viewer from 0."""
    check_size(count)
    return (_record(f"row {at + 1} (index {at})", row) for at, row in enumerate(rows))


def _json_records(file: TextIO, columns: Mapping[str, str]) -> Iterator[SourceRecord]:
    """The content tells JSON from JSON Lines, since `datasets` saves lines as `.json`."""
    text = file.read()
    if not text.strip() or _ONE_OBJECT_A_LINE.match(text):
        lines = {f"line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
        check_size(len(lines))
        return (_record(place, _decode(line, place)) for place, line in lines.items())
    document = _decode(text)
    if not isinstance(document, list):
        rows = _unwrap(document, columns) if isinstance(document, dict) else [document]
        check_size(len(rows))
        return (_record(f"item {n}", row) for n, row in enumerate(rows, start=1))
    check_size(len(document))
    return map(_record, _item_places(text, len(document)), document)


def _decode(text: str, place: str | None = None) -> Any:
    try:
        return JSON.decode(text)
    except json.JSONDecodeError as error:
        raise BadInputError(
            f"this is not valid JSON ({error.msg}: column {error.colno}). The file must hold one "
            "array of objects, or one object a line.",
            place or f"line {error.lineno}",
        ) from error
    except RecursionError as error:
        raise BadInputError("its JSON is nested too deeply to be questions.", place) from error
    except BadInputError as error:
        raise BadInputError(str(error), place) from error


def _item_places(array: str, count: int) -> Iterator[str]:
    """Where each item of a valid JSON array starts. `json` tells only where a value ends."""
    line, start, end = 1, 0, 0
    for item in range(1, count + 1):
        previous, start = start, next(_BEFORE_ITEM.finditer(array, end)).end()
        line += array.count("\n", previous, start)
        yield f"item {item} (line {line})"
        _, end = JSON.raw_decode(array, start)


def _unwrap(document: dict[str, Any], columns: Mapping[str, str]) -> list[Any]:
    """The rows in an object: itself, its columns as pandas saves them, or its one list."""
    values = list(document.values())
    if has_role("question", list(document), columns):
        if all(isinstance(value, list) for value in values):
            values = [dict(enumerate(value)) for value in values]
        if not all(isinstance(value, dict) for value in values):
            return [document]
        if any(value.keys() != values[0].keys() for value in values):
            raise BadInputError("its columns differ in length. Save one object a question.")
        return [dict(zip(document, (v[key] for v in values), strict=True)) for key in values[0]]
    lists = [k for k, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) > 1:
        raise BadInputError(f"it holds several lists: {listed(lists)}. Save one to a file.")
    if lists:
        return list(document[lists[0]])
    return values if all(isinstance(value, dict) for value in values) else [document]


def _record(place: str, row: object) -> SourceRecord:
    if not isinstance(row, dict):
        raise BadInputError(f"expected an object with a question, not {quote(row)}.", place)
    if isinstance(row.get("question"), dict):  # ARC's own files keep the stem and choices in here.
        row |= {f"question.{key}": value for key, value in row.pop("question").items()}
    return SourceRecord(place, tuple(row), tuple(row.values()))
