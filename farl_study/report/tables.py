"""Tables and their cells, as CSV, LaTeX or Markdown. Whatever a label holds, it stays text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import TypeAlias

from pandas import DataFrame, json_normalize

from farl_core.rates import intervals
from farl_core.rates.intervals import UNDEFINED, Estimate
from farl_core.rates.metrics import METRICS
from farl_study.results.groups import Group
from farl_study.results.labels import WORDING, printable, say

# Below this many questions, a rate's interval can be wider than 0.1 on each side.
ENOUGH_QUESTIONS, FEW = intervals.questions_for(0.1), "†"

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
        kind = METRICS[metric].estimator if metric in METRICS else intervals.rate
        digits = 0 if kind is intervals.count else 1 if kind is intervals.mean else digits
        return cls(group.metrics.get(metric, UNDEFINED), group.why_undefined(metric), digits)

    @property
    def defined(self) -> bool:
        return self.estimate.value is not None

    @property
    def text(self) -> str:
        if self.estimate.value is None:
            return "undefined"
        return self._format(self.estimate.value) + FEW * (self.estimate.n < ENOUGH_QUESTIONS)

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
Rows: TypeAlias = list[list[Cell]]


def text_of(cell: Cell) -> str:
    if isinstance(cell, float):
        return "<0.001" if cell < 0.001 else f"{cell:.3f}"
    return "\N{EN DASH}" if cell is None else str(cell)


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

    @property
    def notes(self) -> list[str]:
        """What the dagger means, and why each undefined cell is so."""
        numbers = [cell for row in self.rows for cell in row if isinstance(cell, Number)]
        few = f"{FEW} Rests on fewer than {ENOUGH_QUESTIONS} questions."
        reasons = dict.fromkeys(f"Undefined: {each.why}" for each in numbers if not each.defined)
        return [few] * any(FEW in each.text for each in numbers) + list(reasons)


def table(
    key: str, columns: Sequence[str | Worded], rows: Rows, keys: int = 1, **values: object
) -> Table:
    """The table at a `key` of wording.yaml, whose caption is filled in with `values`."""
    title, caption = say(f"{key}.title"), say(f"{key}.caption", **values)
    return Table(key.partition(".")[2], title, columns, rows, caption, keys)


def metric_table(name: str, groups: Sequence[Group], **values: object) -> Table:
    """A row for each group, and a column for each of the table's metrics that the run measures."""
    shown = list(filter(groups[0].measures, WORDING["report"][name]["metrics"]))
    rows: Rows = [[set_cell(g), *(Number.of(g, m) for m in shown)] for g in groups]
    return table(f"report.{name}", ["Set", *map(groups[0].label_of, shown)], rows, 1, **values)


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
