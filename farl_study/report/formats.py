"""A table as CSV, LaTeX or Markdown. Whatever a label holds, it stays text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple

from pandas import DataFrame, json_normalize

from farl_study.report.tables import FEW, Cell, Number, Table, Worded, text_of
from farl_study.results.labels import printable

# A float cannot break across pages, so a longer table goes on in the next.
_ROWS_PER_FLOAT = 20
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{"
# pandas' own escaping misses captions, and a `[` or `*` that follows the last row's `\\`.
_LATEX_NAMES = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "`": "asciigrave"}
_LATEX_NAMES |= {"<": "less", ">": "greater", "|": "bar", FEW: "dagger"}
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*-"}
    | {character: rf"\text{name}{{}}" for character, name in _LATEX_NAMES.items()}
)


def to_csv(table: Table, warnings: Sequence[str] = ()) -> bytes:
    """Unrounded. An estimate takes four columns, and the column `Note` says why one is empty."""
    records = []
    for row in table.rows:
        record: dict[object, object] = {}
        for column, cell in zip(map(_stored, table.columns), row, strict=True):
            if isinstance(cell, Number):
                names = (column, f"{column} low", f"{column} high", f"{column} n")
                record.update(zip(names, astuple(cell.estimate), strict=False))
            else:
                record[column] = _stored(cell)
        reasons = (cell.why for cell in row if isinstance(cell, Number) and not cell.defined)
        record["Note"] = " ".join([*dict.fromkeys(reasons), *warnings])
        record.update(pair for c in row if isinstance(c, Worded) for pair in c.more.items())
        records.append(record)
    header = list(max(records, key=len, default=()))
    return b"".join(map(csv_line, [header, *(map(each.get, header) for each in records)]))


def _stored(cell: Cell) -> object:
    return cell.value if isinstance(cell, Worded) else cell


def csv_line(cells: Iterable[object]) -> bytes:
    file = io.StringIO()
    csv.writer(file).writerow(map(_csv_cell, cells))
    return file.getvalue().encode()


def _csv_cell(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(cell, tuple | list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@]", cell) else cell


def to_latex(table: Table, warnings: Sequence[str] = ()) -> str:
    """It needs the booktabs and graphicx packages."""
    frame = _frame(table, _latex_cell)
    sides = "l" * table.keys + "r" * (len(table.columns) - table.keys)
    title = table.title if table.title.endswith("?") else f"{table.title}."
    text = ""
    for start in range(0, len(frame), _ROWS_PER_FLOAT):
        about = ["Continued."] if start else [table.caption, *table.notes]
        caption = _latex_cell(" ".join([title, *about, *warnings]))
        rows = frame[start : start + _ROWS_PER_FLOAT]
        text += rows.to_latex(index=False, column_format=sides, caption=caption)
    text = text.replace(r"\begin{tabular}", _SHRINK_TO_FIT + r"\begin{tabular}")
    return text.replace(r"\end{tabular}", r"\end{tabular}}")


def _latex_cell(cell: Cell) -> str:
    if isinstance(cell, Number) and cell.interval:
        return rf"\shortstack[r]{{{_latex_cell(cell.text)}\\\scriptsize ${cell.interval}$}}"
    return printable(text_of(cell)).translate(_LATEX_ESCAPES)


def to_markdown(table: Table) -> str:
    grid = _frame(table, markdown_text).to_markdown(index=False, disable_numparse=True)
    title, *paragraphs = map(markdown_text, (table.title, table.caption, *table.notes))
    return "\n\n".join([f"## {title}", grid, *filter(None, paragraphs)])


def markdown_text(cell: Cell) -> str:
    if isinstance(cell, Number):
        return str(cell)
    return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", printable(text_of(cell)))


def flattened(settings: Mapping[str, object]) -> dict[str, object]:
    """Nested settings, by names in words such as "decoding max tokens"."""
    [flat] = json_normalize(dict(settings), sep=" ").to_dict("records") or [{}]
    return {str(name).replace("_", " "): value for name, value in flat.items()}


def _frame(table: Table, escaped: Callable[[Cell], str]) -> DataFrame:
    rows = [list(map(escaped, row)) for row in table.rows]
    return DataFrame(rows, columns=list(map(escaped, table.columns)))
