"""From a path, a hub id, a task or data in memory to rows."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from farl_core.question_sets.cells import JSON, BadInputError
from farl_core.question_sets.columns import has_role
from farl_core.question_sets.hub import load_hub_rows
from farl_core.question_sets.tables import table_rows
from farl_core.question_sets.tasks import task_rows

TASK_PREFIX = "task:"
_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")
_SAVE_AS_UTF8 = 'In Excel, save as "CSV UTF-8"'
_HUB_ID = re.compile(r"(?P<dataset>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<config>[^:/]+))?")
_EXTENSION = re.compile(r"\.(?:[a-z]{3,7}|gz)$", re.IGNORECASE)

Source: TypeAlias = str | Path | Iterable[Any]
# Each row with its place, as an editor or a data frame shows it.
PlacedRows: TypeAlias = Iterator[tuple[str, Any]]


def is_question_file(source: str) -> bool:
    """Whether `source` is a path, a hub id or a task. A set's name has no slash and no dot."""
    return source.startswith(TASK_PREFIX) or any(mark in source for mark in "/\\.")


def source_rows(source: Any, split: str | None, columns: Mapping[str, str]) -> PlacedRows:
    if isinstance(source, str) and source.startswith(TASK_PREFIX):
        if columns:
            raise BadInputError("a task names its own question and answer. Map no columns.")
        return _indexed(task_rows(source.removeprefix(TASK_PREFIX), split))
    if isinstance(source, str) and (hub := _as_hub_id(source)):
        return _indexed(load_hub_rows(hub["dataset"], hub["config"], split or "test"))
    if isinstance(source, Mapping):
        raise BadInputError(f"it maps the names {list(source)}. Give one split's rows.")
    if split is not None:
        raise BadInputError(f"it has no splits, so it has no {split!r}. Leave the split out.")
    if isinstance(source, str | Path):
        return _file_rows(Path(source).expanduser(), columns)
    if hasattr(source, "notna"):  # A data frame, which has several ways to say "missing".
        source = source.astype(object).where(source.notna(), None).rename(columns=str)
        return _indexed(source.to_dict("records"))
    return _indexed(source.with_format(None) if hasattr(source, "with_format") else source)


def _indexed(rows: Iterable[object]) -> PlacedRows:
    return ((f"index {at}", row) for at, row in enumerate(rows))


def _as_hub_id(source: str) -> re.Match[str] | None:
    """What has a file's extension or starts with a folder that exists is a path, maybe mistyped."""
    hub = _HUB_ID.fullmatch(source)
    if not hub or Path(source).exists() or _EXTENSION.search(hub["dataset"]):
        return None
    return hub if hub["config"] or not Path(hub["owner"]).is_dir() else None


def _file_rows(path: Path, columns: Mapping[str, str]) -> PlacedRows:
    if not path.is_file():
        raise BadInputError(f"no such file. Looked for {path.absolute()}.")
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise BadInputError(f"its name must end in one of {', '.join(_SUFFIXES)}. {_SAVE_AS_UTF8}.")
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
            return
        with path.open(encoding="utf-8-sig") as file:
            is_json = "json" in suffix or re.match(r"[\s\[]*\{", file.read(1000))
            file.seek(0)
            yield from (_json_rows if is_json else table_rows)(file, columns)
    except UnicodeDecodeError as error:
        raise BadInputError(f"its encoding must be UTF-8. {_SAVE_AS_UTF8}.") from error
    except OSError as error:
        raise BadInputError(f"it could not be read: {error.strerror or error}.") from error


def _parquet_rows(path: Path) -> PlacedRows:
    import pyarrow.parquet  # Slow to import, and no other format needs it.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _indexed(row for part in file.iter_batches(4096) for row in part.to_pylist())
    except pyarrow.ArrowException as error:
        raise BadInputError(f"it is not a whole Parquet file: {error}") from error


def _json_rows(file: TextIO, columns: Mapping[str, str]) -> PlacedRows:
    """The content tells JSON from JSON Lines, since `datasets` saves lines as `.json`."""
    text = file.read()
    if not text.strip() or re.match(r"\s*+\{.*\}[ \t]*+\n\s*+\{", text):
        lines = enumerate(text.split("\n"), start=1)
        return ((f"line {n}", _decode(line, n)) for n, line in lines if line.strip())
    document = _decode(text, 1)
    rows = _unwrap(document, columns) if isinstance(document, dict) else document
    return _indexed(rows if isinstance(rows, list) else [rows])


def _decode(text: str, first_line: int) -> Any:
    try:
        return JSON.decode(text)
    except json.JSONDecodeError as error:
        raise BadInputError(
            f"line {first_line + error.lineno - 1}: this is not valid JSON ({error.msg}: column "
            f"{error.colno}). The file must hold one array of objects, or one object a line."
        ) from error
    except (RecursionError, BadInputError) as error:
        raise BadInputError(f"line {first_line}: this JSON cannot be read: {error}") from error


def _unwrap(document: dict[str, Any], columns: Mapping[str, str]) -> list[Any]:
    """The rows in an object: itself, its columns as pandas saves them, or its one list."""
    values = list(document.values())
    if has_role("question", list(document), columns):
        if not all(isinstance(value, dict | list) for value in values):
            return [document]
        cells = [each if isinstance(each, dict) else dict(enumerate(each)) for each in values]
        if any(each.keys() != cells[0].keys() for each in cells):
            raise BadInputError("its columns differ in length. Save one object a question.")
        return [dict(zip(document, (c[key] for c in cells), strict=True)) for key in cells[0]]
    lists = [k for k, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) > 1:
        raise BadInputError(f"it holds several lists: {lists}. Save one to a file.")
    if lists:
        return list(document[lists[0]])
    return values if all(isinstance(value, dict) for value in values) else [document]
