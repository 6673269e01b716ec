"""Groups' metrics as the cells and tables of a report."""

from collections.abc import Mapping, Sequence

from farl_core.rates.intervals import UNDEFINED
from farl_study.report.tables import Cell, Number, Table, digits_of
from farl_study.results.groups import Group


def number(group: Group, metric: str) -> Number:
    estimate = group.metrics.get(metric, UNDEFINED)
    return Number(estimate, group.why_undefined(metric), digits_of(metric))


def metric_table(
    groups: Sequence[Group], name: str, title: str, columns: Mapping[str, str], caption: str
) -> Table:
    rows: list[list[Cell]] = [[each.name, *(number(each, m) for m in columns)] for each in groups]
    return Table(name, title, ["Set", *columns.values()], rows, caption)
