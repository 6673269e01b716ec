"""Tables, and their text as CSV, Markdown and LaTeX. Whatever a label holds, it stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import zip_longest
from typing import TypeAlias

from farl_core.rates import intervals
from farl_core.rates.intervals import UNDEFINED, Estimate
from farl_core.rates.metrics import METRICS
from farl_study.results.cautions import ENOUGH_QUESTIONS
from farl_study.results.groups import Group
from farl_study.results.labels import METRIC_LABELS

FEW = "†"


@dataclass(frozen=True)
class Number:
    """An estimate as a cell. `why` is the reason to give, should it be undefined."""

    estimate: Estimate
    why: str
    digits: int = 3
    signed: bool = False

    @classmethod
    def of(cls, group: Group, metric: str, digits: int = 3) -> "Number":
        """`digits` is for a rate. A count has none, and a mean one."""
        kind = METRICS[metric].estimate if metric in METRICS else intervals.rate
        digits = 0 if kind is intervals.count else 1 if kind is intervals.mean else digits
        return cls(group.metrics.get(metric, UNDEFINED), group.why_undefined(metric), digits)

    @property
    def defined(self) -> bool:
        return self.estimate.value is not None

    @property
    def few(self) -> bool:
        return self.defined and self.estimate.n < ENOUGH_QUESTIONS

    @property
    def text(self) -> str:
        if self.estimate.value is None:
            return "undefined"
        return self._format(self.estimate.value) + FEW * self.few

    @property
    def interval(self) -> str:
        low, high = self.estimate.low, self.estimate.high
        if low is None or high is None or low == high:
            return ""
        return f"[{self._format(low)}, {self._format(high)}]"

    def _format(self, value: float) -> str:
        return f"{value:{'+' * self.signed}z.{self.digits}f}"

    def __str__(self) -> str:
        return f"{self.text} {self.interval}".strip()


@dataclass(frozen=True)
class Worded:
    """A cell that readers see as `text`. A CSV file holds `value`, and `more` as last columns."""

    text: str
    value: object
    more: Mapping[str, object] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return self.text


def set_cell(group: Group) -> Worded:
    return Worded(group.title, group.name, {"Split": " ".join(group.splits)})


# None is a cell to which nothing applies, and a float is a p-value.
Cell: TypeAlias = Number | Worded | str | int | float | None


def text_of(cell: Cell) -> str:
    if isinstance(cell, float):
        return "<0.001" if cell < 0.001 else f"{cell:.3f}"
    return "\N{EN DASH}" if cell is None else str(cell)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes}m {rest}s" if hours else f"{minutes}m {rest}s"


@dataclass(frozen=True)
class Table:
    """`name` is its file's stem. The first `keys` columns say what a row is about."""

    name: str
    title: str
    columns: Sequence[str | Worded]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    keys: int = 1

    def with_column(self, column: str, cells: Iterable[Cell]) -> "Table":
        rows = [[*row, cell] for row, cell in zip(self.rows, cells, strict=True)]
        return replace(self, columns=[*self.columns, column], rows=rows)

    def repeats(self, index: int) -> int:
        """How many of a row's leading keys repeat the row above, and so need not be shown."""
        if index == 0:
            return 0
        row, above = self.rows[index], self.rows[index - 1]
        return next((at for at in range(self.keys - 1) if row[at] != above[at]), self.keys - 1)

    @property
    def notes(self) -> list[str]:
        """What the dagger means, and why each undefined cell is so."""
        numbers = [cell for row in self.rows for cell in row if isinstance(cell, Number)]
        few = f"{FEW} Rests on fewer than {ENOUGH_QUESTIONS} questions."
        reasons = dict.fromkeys(f"Undefined: {each.why}" for each in numbers if not each.defined)
        return [few] * any(each.few for each in numbers) + list(reasons)


def metric_table(
    name: str, title: str, groups: Sequence[Group], metrics: Sequence[str], caption: str
) -> Table:
    rows: list[list[Cell]] = [[set_cell(g), *(Number.of(g, m) for m in metrics)] for g in groups]
    return Table(name, title, ["Set", *(METRIC_LABELS[each] for each in metrics)], rows, caption)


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


def csv_line(cells: Iterable[object]) -> bytes:
    file = io.StringIO()
    csv.writer(file).writerow(map(_not_a_formula, cells))
    return file.getvalue().encode()


def _not_a_formula(cell: object) -> object:
    risky = isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@]", cell)
    return f"'{cell}" if risky else cell


def to_markdown(table: Table) -> str:
    def line(cells: Sequence[Cell]) -> str:
        texts = (
            markdown_text(str(c)) if isinstance(c, str | Worded) else text_of(c) for c in cells
        )
        return f"| {' | '.join(texts)} |"

    rule = "|" + " --- |" * table.keys + " ---: |" * (len(table.columns) - table.keys)
    grid = "\n".join([line(table.columns), rule, *map(line, table.rows)])
    paragraphs = [markdown_text(text) for text in (table.caption, *table.notes) if text]
    return "\n\n".join([f"## {markdown_text(table.title)}", grid, *paragraphs]) + "\n"


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", " ".join(text.split()))


_LATEX = str.maketrans(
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


def latex_text(text: str) -> str:
    words = "".join(each if each.isprintable() else " " for each in text).split()
    return re.sub("-(?=-)", "-{}", " ".join(words).translate(_LATEX))  # Or they join as a dash.


def to_latex(table: Table, warnings: Sequence[str] = ()) -> str:
    """A float that needs the booktabs and graphicx packages."""

    def cell_text(cell: Cell) -> str:
        if not isinstance(cell, Number) or not cell.defined:
            return latex_text(text_of(cell))
        interval = rf" {{\scriptsize ${cell.interval}$}}" if cell.interval else ""
        return f"${cell.text.removesuffix(FEW)}$" + latex_text(FEW * cell.few) + interval

    def line(cells: Sequence[Cell]) -> str:
        return " & ".join(map(cell_text, cells)) + r" \\"

    body = []
    for index, row in enumerate(table.rows):
        repeats = table.repeats(index)
        if index and table.keys > 1 and not repeats:
            body.append(r"\addlinespace")
        body.append(line([""] * repeats + list(row[repeats:])))
    caption = " ".join([f"{table.title}.", table.caption, *table.notes, *warnings])
    alignment = "l" * table.keys + "r" * (len(table.columns) - table.keys)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        line(table.columns),
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
