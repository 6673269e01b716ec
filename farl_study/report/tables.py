"""Tables and their cells, whatever format they are written in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from farl_core.rates import intervals
from farl_core.rates.intervals import UNDEFINED, Estimate
from farl_core.rates.metrics import METRICS
from farl_study.results.groups import Group
from farl_study.results.labels import WORDING, say

# Below this many questions, a rate's interval can be wider than 0.1 on each side.
ENOUGH_QUESTIONS, FEW = intervals.questions_for(0.1), "†"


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
