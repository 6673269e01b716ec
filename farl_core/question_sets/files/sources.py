"""From a path or a hub id to rows."""

import re
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path

from farl_core.question_sets.files.documents import json_rows
from farl_core.question_sets.files.rows import BadInputError, Row, check_size
from farl_core.question_sets.files.tables import table_rows
from farl_core.question_sets.hub import load_hub_rows

_TEXT_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), table_rows),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows),
}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SAVE_AS_UTF8 = 'In Excel, save as "CSV UTF-8"'
_HUB_ID = re.compile(r"(?P<dataset>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<config>[^:/]+))?")
_EXTENSION = re.compile(r"\.(?:[a-z]{3,7}|gz)$", re.IGNORECASE)
_DEFAULT_HUB_SPLIT = "test"


def is_question_file(source: str) -> bool:
    """Whether `source` is a path or a hub id. A set's name has no slash and no dot."""
    return any(mark in source for mark in "/\\.")


def source_rows(source: str, split: str | None, columns: Mapping[str, str]) -> Iterator[Row]:
    if hub := _as_hub_id(source):
        yield from _hub_rows(hub["dataset"], hub["config"], split or _DEFAULT_HUB_SPLIT)
        return
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not path.exists():
        raise BadInputError(f"no such file. Looked for {path.absolute()}.")
    if path.is_dir():
        raise BadInputError("this is a folder. Name one file in it.")
    if split is not None:
        raise BadInputError(f"a file has no splits, so it has no {split!r}. Leave the split out.")
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
        elif suffix in _TEXT_READERS:
            with path.open(encoding="utf-8-sig") as file:
                yield from _TEXT_READERS[suffix](file, columns)
        elif suffix in _WORKBOOKS:
            raise BadInputError(f"workbooks are not read. {_SAVE_AS_UTF8}.")
        else:
            raise BadInputError(
                f"its name must end in one of {', '.join(_TEXT_READERS)} or .parquet."
            )
    except UnicodeDecodeError as error:
        raise BadInputError(
            f"its encoding is not UTF-8. {_SAVE_AS_UTF8}; in an editor, save as UTF-8."
        ) from error
    except RecursionError as error:
        raise BadInputError("its JSON is nested too deeply to be questions.") from error
    except OSError as error:
        raise BadInputError(f"it could not be read: {error.strerror or error}.") from error


def _as_hub_id(source: str) -> re.Match[str] | None:
    """What has a file's extension or starts with a folder that exists is a path, maybe mistyped."""
    hub = _HUB_ID.fullmatch(source)
    if not hub or Path(source).exists() or _EXTENSION.search(hub["dataset"]):
        return None
    return hub if hub["config"] or not Path(hub["owner"]).is_dir() else None


def _hub_rows(dataset: str, config: str | None, split: str) -> Iterator[Row]:
    records = load_hub_rows(dataset, config, split)
    if isinstance(records, Sized):
        check_size(len(records))
    for number, record in enumerate(records, start=1):
        yield Row.from_record(_unnumbered(number), record)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet  # Slow to import, and no other format needs it.

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            check_size(file.metadata.num_rows)
            records = (row for batch in file.iter_batches(4096) for row in batch.to_pylist())
            for number, record in enumerate(records, start=1):
                yield Row.from_record(_unnumbered(number), record)
    except pyarrow.ArrowException as error:
        raise BadInputError(f"it is not a whole Parquet file: {error}") from error


def _unnumbered(number: int) -> str:
    """pandas and the hub's viewer count from 0, and people from 1."""
    return f"row {number} (index {number - 1})"
