"""A table as LaTeX, for the booktabs and graphicx packages. Any label stays text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from textwrap import wrap

from farl_study.report.tables import FEW, Cell, Number, Table, text_of

# A float cannot break across pages, so a longer table goes on in the next.
_ROWS_PER_FLOAT = 16
# Narrow columns spare a table from being shrunk to fit the page. These are in characters.
_KEY_WIDTH, _HEADING_WIDTH = 18, 11
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be read as arguments of the last row's `\\`.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "`": r"\textasciigrave{}",
        FEW: r"\textsuperscript{\dag}",
        "\N{EN DASH}": r"\textendash{}",
    }
)


def to_latex(table: Table, warnings: Sequence[str] = ()) -> str:
    title = table.title if table.title.endswith("?") else f"{table.title}."
    floats = []
    for start in range(0, len(table.rows), _ROWS_PER_FLOAT):
        about = ["Continued."] if start else [table.caption, *table.notes]
        part = replace(table, rows=table.rows[start : start + _ROWS_PER_FLOAT])
        floats += _float(part, " ".join([title, *about, *warnings]))
    return "".join(f"{line}\n" for line in floats)


def _float(table: Table, caption: str) -> list[str]:
    sides = "l" * table.keys + "r" * (len(table.columns) - table.keys)
    headings = (
        _stacked(_wrapped(column, _HEADING_WIDTH), side, "b")
        for column, side in zip(table.columns, sides, strict=True)
    )
    return [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_escaped(caption)}}}",
        r"\smallskip\setlength{\tabcolsep}{4pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{sides}}}",
        r"\toprule",
        " & ".join(headings) + r" \\",
        r"\midrule",
        *_body(table),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]


def _body(table: Table) -> Iterator[str]:
    for index, row in enumerate(table.rows):
        repeats = table.repeats(index)
        if index and table.keys > 1 and not repeats:
            yield r"\addlinespace"
        keys = (_stacked(_wrapped(cell, _KEY_WIDTH), "l") for cell in row[repeats : table.keys])
        yield " & ".join([*[""] * repeats, *keys, *map(_value, row[table.keys :])]) + r" \\"


def _value(cell: Cell) -> str:
    if not isinstance(cell, Number) or not cell.defined:
        return _escaped(text_of(cell))
    figure = f"${cell.text.removesuffix(FEW)}$" + _escaped(FEW * cell.few)
    return _stacked([figure, rf"\scriptsize ${cell.interval}$"], "r") if cell.interval else figure


def _wrapped(cell: Cell, width: int) -> list[str]:
    lines = wrap(text_of(cell), width, break_long_words=False, break_on_hyphens=False)
    return list(map(_escaped, lines))


def _stacked(lines: Sequence[str], side: str, anchor: str = "t") -> str:
    """Several lines in one cell, of which the top or the bottom one is level with the row."""
    text = r"\\".join(lines)
    if len(lines) < 2:
        return text
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"


def _escaped(text: str) -> str:
    words = "".join(each if each.isprintable() else " " for each in text).split()
    return re.sub("-(?=-)", "-{}", " ".join(words).translate(_ESCAPES))  # Or they join as a dash.
