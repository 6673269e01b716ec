"""From a path, a hub id, an lm-eval task or data in memory to rows."""

import csv
import json
import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple, TextIO, TypeAlias

from farl_core.errors import FarlError
from farl_core.question_sets.cells import JSON, BadInputError, quote
from farl_core.question_sets.columns import has_role
from farl_core.question_sets.rows import split_options

_SPLIT_KEYS = {"test": "test_split", "validation": "validation_split", "train": "training_split"}
_FOR_EXAMPLES = ("training_split", "validation_split", "fewshot_split", "fewshot_config")
# The words that only set up a completion, which FARL's own prompt replaces.
_FRAME = re.compile(
    r"\A(?:Question|Q|Problem):\s*|\s(?:Answer|A|Solution):(?: Let's think step by step\.)?\s*\Z"
    r"|\AThe following are multiple choice questions \(with answers\) about [^.]*\."
    r"(?: Think step by step and then finish your answer with .*)?"
)
TASK_PREFIX = "task:"
_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")
_SAVE_AS_UTF8 = 'In Excel, save as "CSV UTF-8"'
_HUB_ID = re.compile(r"(?P<dataset>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<config>[^:/]+))?")
_EXTENSION = re.compile(r"\.(?:[a-z]{3,7}|gz)$", re.IGNORECASE)

Source: TypeAlias = str | Path | Iterable[Any]
# Each row with its place, as an editor or a data frame shows it.
PlacedRows: TypeAlias = Iterator[tuple[str, Any]]
_HEADER_SEARCH_LINES = 100


def load_hub_rows(hub_id: str, config: str | None, split: str) -> Any:
    """A split of a hub dataset. A mirror is used for the datasets that it holds."""
    import datasets  # Slow to import, and `chains` does not need it.

    local = mirrored(hub_id)
    try:
        return datasets.load_dataset(str(local or hub_id), config, split=split)
    except Exception as error:  # datasets, the hub client and httpx share no base class.
        advice = f"Check the network, or set FARL_DATA_DIR to a folder with a copy under {hub_id}/."
        if local:
            advice = f"Copy {hub_id} there, whole."
        elif "gated" in str(error).lower():
            page = f"https://huggingface.co/datasets/{hub_id}"
            advice = f"It is gated: accept its terms at {page} and run `hf auth login`."
        raise FarlError(f"Could not load {local or hub_id} ({split}): {error}\n{advice}") from error


def mirrored(hub_id: str) -> Path | None:
    """The mirror's copy of a dataset, if it has one."""
    mirror = os.environ.get("FARL_DATA_DIR")
    if mirror and not Path(mirror).is_dir():
        raise FarlError(f"FARL_DATA_DIR is {mirror}, which is not a folder. Correct or unset it.")
    return Path(mirror, hub_id) if mirror and Path(mirror, hub_id).is_dir() else None


def task_rows(name: str, split: str | None) -> list[dict[str, Any]]:
    state = random.getstate()
    random.seed(0)  # Some tasks shuffle their choices, and a question must stay the same.
    try:
        task = _load(name, split)
        rows = [_row(task, doc) for doc in task.task_docs]
    except BadInputError:
        raise
    except Exception as error:  # It runs the task's own code.
        raise BadInputError(f"lm-eval could not load it: {error!r}") from error
    finally:
        random.setstate(state)
    # A task that scores each choice apart may always keep the right one in one place.
    fixed = isinstance(task.config.doc_to_target, int) or len(rows) >= 10
    if fixed and len({str(row["answer"]) for row in rows}) == 1:
        if task.config.process_results or not all(row["choices"] for row in rows):
            raise BadInputError("all its targets are the same, so they are not its answers.")
        for row in rows:
            row["answer"] = row["choices"].pop(ascii_uppercase.index(row["answer"][0]))
            row["distractors"] = row.pop("choices")
    return rows


def _load(name: str, split: str | None) -> Any:
    from lm_eval.api.task import ConfigurableTask  # Slow to import, and no other source needs it.
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    if not (file := Path(name).expanduser()).is_file():
        entry = None if name.endswith(".yaml") else TaskManager().task_index.get(name)
        if not (entry and entry.yaml_path):
            raise BadInputError("this is neither a YAML file nor a task in `lm_eval ls tasks`.")
        file = entry.yaml_path
    config = dict(load_yaml(file))
    if "class" in config or "group" in config:
        raise BadInputError("it is a group or a Python task. Name one task with a dataset.")
    own = config.get("test_split") or config.get("validation_split")
    config["test_split"] = (config.get(_SPLIT_KEYS.get(split, "")) or split) if split else own
    config |= dict.fromkeys(_FOR_EXAMPLES) | {"num_fewshot": 0}
    if (path := config.get("dataset_path")) and (local := mirrored(path)):
        config["dataset_path"] = str(local)
    task = ConfigurableTask(config=config)
    if task.multiple_input or "loglikelihood" in task.config.output_type:
        raise BadInputError("it scores a text's likelihood, and asks no question. Choose another.")
    return task


def _row(task: Any, doc: dict[str, Any]) -> dict[str, Any]:
    parts = (task.resolve_field(doc, task.config.description) or "", task.doc_to_text(doc))
    text = "\n\n".join(filter(None, (_FRAME.sub("", str(part).strip()).strip() for part in parts)))
    answer, choices = task.doc_to_target(doc), []
    if task.config.doc_to_choice is not None:
        choices = [str(choice).strip() for choice in task.doc_to_choice(doc)]
        letters = dict(zip(choices, ascii_uppercase, strict=False))
        answer = answer[0] if isinstance(answer, list) and len(answer) == 1 else answer
        if isinstance(answer, int):  # A target is a choice's position, or else its text.
            answer = dict(enumerate(ascii_uppercase[: len(choices)])).get(answer)
        else:
            answer = letters.get(str(answer).strip())
        stem, shown = split_options(text)
        are_labels = all(choice.strip("().").upper() == letters.get(choice) for choice in choices)
        if are_labels or list(shown) == choices:
            text, choices = stem, list(shown)
        answer = answer and f"{answer})"  # A bare letter could also be a choice's text.
    return {"id": doc.get("id"), "question": text, "choices": choices, "answer": answer}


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


class _Header(NamedTuple):
    separator: str
    line: int
    names: list[str]
    width: int


def table_rows(file: TextIO, columns: Mapping[str, str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row under the header, with its line."""
    csv.field_size_limit(2**31 - 1)  # A cell that is read has its own limit, and a clearer error.
    top = list(islice(file, _HEADER_SEARCH_LINES))
    if not "".join(top).strip():
        return
    header = _find_header(top, columns)
    # A repeated name gets a space, so that it stays a column of its own.
    names = [name + " " * header.names[:at].count(name) for at, name in enumerate(header.names)]
    named = {at: name for at, name in enumerate(names) if name.strip()}
    # Unnamed columns on the left are an index. A cell under any other is a row that has slipped.
    allowed = {*range(min(named, default=0)), *named}
    # Strict, or a quote that is never closed would swallow the rows after it.
    lines = chain(top[header.line :], file)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    place = f"line {header.line + 1}"
    try:
        for cells in reader:
            if stray := "".join(cell for at, cell in enumerate(cells) if at not in allowed).strip():
                raise BadInputError(
                    f"{place}: {quote(stray)} is under no column's name. Name its column, or put "
                    f"double quotes around the cell that holds a {header.separator!r}."
                )
            if cells == header.names:  # Files that were joined repeat their header.
                yield place, {}
            elif len(cells) > 1 or "".join(cells).strip():
                yield place, {name: cells[at] for at, name in named.items() if at < len(cells)}
            place = f"line {header.line + reader.line_num + 1}"
    except csv.Error as error:
        raise BadInputError(
            f"{place}: a quoted cell does not end where it should ({error}). Close its quotes, and "
            'write a quote inside a cell as "".'
        ) from error


def _find_header(lines: list[str], columns: Mapping[str, str]) -> _Header:
    """The first line that names the question and the answer, under any separator."""
    above: list[_Header] = []
    for (number, line), mark in product(enumerate(lines, start=1), ",;\t|"):
        names = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
        header = _Header(mark, number, names, sum(bool(name.strip()) for name in names))
        if has_role("question", names, columns) and has_role("answer", names, columns):
            if rows := [e.line for e in above if e.separator == mark and e.width >= header.width]:
                raise BadInputError(
                    f"line {rows[0]}: this may be a question, but the header is below it, on line "
                    f"{number}. Delete this line, or move the header to the top."
                )
            return header
        above.append(header)
    # The reader will refuse the likeliest line, and list its names.
    return max(above, key=lambda e: (min(e.width, 2), has_role("question", e.names, columns)))
