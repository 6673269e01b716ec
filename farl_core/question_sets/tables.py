"""CSV and TSV, as spreadsheets save them."""

import csv
from collections.abc import Iterator, Mapping
from itertools import chain, islice, product
from typing import NamedTuple, TextIO

from farl_core.question_sets.cells import BadInputError, quote
from farl_core.question_sets.columns import has_role

_HEADER_SEARCH_LINES = 100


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
