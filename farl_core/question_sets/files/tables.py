"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple, TextIO

from farl_core.question_sets.files.columns import find_layout, has_role
from farl_core.question_sets.files.records import BadInputError, SourceRecord, check_size, quote

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_MAX_CELL_CHARACTERS = 10_000_000
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


class _Header(NamedTuple):
    separator: str
    line: int
    names: tuple[str, ...]

    @property
    def named(self) -> list[int]:
        return [at for at, name in enumerate(self.names) if name.strip()]


def table_records(file: TextIO, columns: Mapping[str, str]) -> Iterator[SourceRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    header = _find_header(list(islice(file, _HEADER_SEARCH_LINES)), columns)
    find_layout(header.names, columns)  # So that a fault in the header is not blamed on a row.
    check_size(sum(1 for _ in _rows(file, header)))
    # Unnamed columns on the left are an index. A cell under any other is a row that has slipped.
    allowed = {*range(header.named[0]), *header.named}
    for place, cells in _rows(file, header):
        if stray := "".join(cell for at, cell in enumerate(cells) if at not in allowed).strip():
            raise BadInputError(
                f"{quote(stray)} is under no column's name. Name its column, or put double quotes "
                f"around the cell that holds a {header.separator!r}.",
                place,
            )
        if tuple(cells) != header.names:  # Files that were joined repeat their header.
            yield SourceRecord(place, header.names, cells + [""] * (len(header.names) - len(cells)))


def _find_header(lines: list[str], columns: Mapping[str, str]) -> _Header:
    """The first line that names the question and the answer, under any separator.

    Failing that it is the line most like a header, so that the message can list its names.
    """
    declared = _SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
    candidates = [
        _Header(mark, n, tuple(next(csv.reader([line], delimiter=mark, skipinitialspace=True))))
        for n, line in enumerate(lines, start=1)
        for mark in (declared[1] if declared else _SEPARATORS)
    ]

    def likeness(header: _Header) -> tuple[int, int]:
        roles = sum(has_role(role, header.names, columns) for role in ("question", "answer"))
        return roles, (0 if roles == 2 else min(len(header.named), 2))

    best = max(candidates, key=likeness, default=None)
    if best is None or not best.named:
        raise BadInputError("it holds no questions.")
    for other in candidates if likeness(best)[0] == 2 else ():
        above = other.line < best.line and other.separator == best.separator
        if above and len(other.named) >= len(best.named):
            raise BadInputError(
                f"this may be a question, but the header is below it, on line {best.line}. "
                "Delete this line, or move the header to the top.",
                f"line {other.line}",
            )
    return best


def _rows(file: TextIO, header: _Header) -> Iterator[tuple[str, list[str]]]:
    """The rows under the header that are not empty, each with its place."""
    file.seek(0)
    hidden = bool(_SEPARATOR_LINE.fullmatch(file.readline()))  # Excel gives this line no row.
    lines = islice(file, header.line - 1, None)
    # Strict, or a quote that is never closed would swallow the rows after it.
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    row = header.line - hidden
    while True:
        row, line = row + 1, header.line + reader.line_num + 1
        place = f"row {row}" if row == line else f"row {row} (line {line})"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise BadInputError(
                f"a quoted cell does not end where it should ({error}). Close its quotes, and "
                'write a quote inside a cell as "".',
                place,
            ) from error
        if "".join(cells).strip():
            yield place, cells
