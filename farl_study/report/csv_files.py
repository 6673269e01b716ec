"""A table, and a run's traces, as CSV. No text in them is a formula to a spreadsheet."""

import csv
import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import astuple
from itertools import zip_longest

from farl_core.runs.folder import RunFolder
from farl_study.report.tables import Cell, Number, Table, Worded
from farl_study.results.trace_rows import TRACE_COLUMNS, trace_rows

# All other columns may quote a question or its answer.
_WITHOUT_TEXT = {
    *("set", "split", "question_id", "condition", "outcome", "eligible", "control"),
    *("empty_thought", "finished", "tokens", "budget", "read_from", "conclusion_from"),
}


def to_csv(table: Table, warnings: Sequence[str] = ()) -> bytes:
    """Unrounded. An estimate takes four columns, and the column `Note` says why one is empty."""
    wide = [any(isinstance(c, Number) for c in column) for column in zip(*table.rows, strict=True)]

    def spread(cells: Sequence[Cell], beside: Callable[[Cell], list[object]]) -> Iterator[object]:
        for cell, is_wide in zip_longest(cells, wide):
            if isinstance(cell, Number):
                yield from astuple(cell.estimate)
            else:
                yield cell.value if isinstance(cell, Worded) else cell
                yield from beside(cell) if is_wide else ()

    more = [
        {name: value for c in row if isinstance(c, Worded) for name, value in c.more.items()}
        for row in table.rows
    ]
    last = list(dict.fromkeys(name for each in more for name in each))
    lines = [[*spread(table.columns, lambda c: [f"{c} low", f"{c} high", f"{c} n"]), "Note", *last]]
    for row, values in zip(table.rows, more, strict=True):
        reasons = (cell.why for cell in row if isinstance(cell, Number) and not cell.defined)
        note = " ".join([*dict.fromkeys(reasons), *warnings])
        lines.append([*spread(row, lambda _: [None] * 3), note, *map(values.get, last)])
    return b"".join(map(csv_line, lines))


def traces_csv(run: RunFolder, withheld: Collection[str]) -> Iterator[bytes]:
    """Row by row, since they may not fit in memory. The `withheld` sets' rows have no text."""
    yield BOM_UTF8 + csv_line([*TRACE_COLUMNS, "text_withheld"])  # Or Excel misreads the letters.
    for label in run.settings.sets:
        shown = _WITHOUT_TEXT if label in withheld else TRACE_COLUMNS
        for row in trace_rows(run, label):
            cells = (_flat(row[name]) if name in shown else None for name in TRACE_COLUMNS)
            yield csv_line([*cells, label in withheld])


def _flat(cell: object) -> object:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, tuple | list | dict) else cell


def csv_line(cells: Iterable[object]) -> bytes:
    file = io.StringIO()
    csv.writer(file).writerow(map(_not_a_formula, cells))
    return file.getvalue().encode()


def _not_a_formula(cell: object) -> object:
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@]", cell)
    return f"'{cell}" if risky else cell
