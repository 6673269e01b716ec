"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple, TextIO

from farl_core.question_sets.files.layout import find_layout, has_role
from farl_core.question_sets.files.rows import BadInputError, Row, check_count, quote

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_MAX_CELL_CHARACTERS = 10_000_000
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


class _Header(NamedTuple):
    separator: str
    line: int
    names: tuple[str, ...]


def table_rows(file: TextIO, columns: Mapping[str, str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    top = list(islice(file, _HEADER_SEARCH_LINES))
    declared = _SEPARATOR_LINE.fullmatch(top[0]) if top else None
    header = _find_header(top, declared[1] if declared else _SEPARATORS, columns)
    if header is None:
        return
    find_layout(header.names, columns)  # So that a fault in the header is not blamed on a row.
    check_count(_records(file, header))
    named = [at for at, name in enumerate(header.names) if name.strip()]
    # Unnamed columns on the left are an index. A cell under any other is a row that has slipped.
    blank = [at for at in range(named[0], len(header.names)) if not header.names[at].strip()]
    width = len(header.names)
    for row, line, cells in _records(file, header):
        place = _place(row, line)
        if tuple(cells) == header.names:
            continue
        if stray := "".join(cells[width:] + [cells[at] for at in blank if at < len(cells)]).strip():
            raise BadInputError(
                f"{quote(stray)} is under no column's name. Name its column, or put double quotes "
                f"around the cell that holds a {header.separator!r}.",
                place,
            )
        yield Row(place, header.names, cells + [""] * (width - len(cells)))


def _place(row: int, line: int) -> str:
    return f"row {row}" if row == line else f"row {row} (line {line})"


def _find_header(lines: list[str], separators: str, columns: Mapping[str, str]) -> _Header | None:
    """The first line that names the question and the answer, under any separator.

    Failing that it is the line most like a header, so that the message can list its names.
    """
    candidates = [
        _Header(separator, number, _cells(line, separator))
        for number, line in enumerate(lines, start=1)
        for separator in separators
    ]
    candidates = [header for header in candidates if _filled(header)]
    if not candidates:
        return None

    def likeness(header: _Header) -> tuple[int, int]:
        roles = sum(has_role(role, header.names, columns) for role in ("question", "answer"))
        return roles, (0 if roles == 2 else min(_filled(header), 2))

    best = max(candidates, key=likeness)
    if likeness(best)[0] < 2:
        return best
    for other in candidates:
        above = other.line < best.line and other.separator == best.separator
        if above and _filled(other) >= _filled(best):
            raise BadInputError(
                f"this may be a question, but the header is below it, on line {best.line}. "
                "Delete this line, or move the header to the top.",
                f"line {other.line}",
            )
    return best


def _filled(header: _Header) -> int:
    return sum(bool(name.strip()) for name in header.names)


def _cells(line: str, separator: str) -> tuple[str, ...]:
    return tuple(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))


def _records(file: TextIO, header: _Header) -> Iterator[tuple[int, int, list[str]]]:
    """The rows under the header that are not empty, with their row and line numbers."""
    file.seek(0)
    hidden = bool(_SEPARATOR_LINE.fullmatch(file.readline()))  # Excel gives this line no row.
    start = header.line + 1
    # Strict, or a quote that is never closed would swallow the rows after it.
    reader = csv.reader(
        islice(file, header.line - 1, None),
        delimiter=header.separator,
        skipinitialspace=True,
        strict=True,
    )
    row, line = start - hidden, start
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield row, line, cells
            row, line = row + 1, start + reader.line_num
    except csv.Error as error:
        raise BadInputError(
            f"a quoted cell does not end where it should ({error}). Close its quotes, and write "
            'a quote inside a cell as "".',
            _place(row, line),
        ) from error
