"""A run's numbers in the terminal."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import rich.box
import rich.table
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from farl_study.report import REPORT_FILE
from farl_study.report.tables import Cell, Number, Table, text_of
from farl_study.results.groups import Group, groups_of
from farl_study.results.run_folder import RunFolder
from farl_study.results.summary import summarize_set
from farl_study.results.verdict import read_all

if TYPE_CHECKING:
    from farl_study.report.page import Page

# As many as fit 80 columns. The report has the rest.
_COLUMNS = {"acc": "Accuracy", "rpsr": "R-PSR", "tpsr": "T-PSR"}


def print_run(run: RunFolder, groups: Sequence[Group] | None = None) -> None:
    """The main rates, and what they say. Without `groups`, they are recomputed from the traces."""
    if groups is None:
        groups = groups_of(run, {label: summarize_set(run, label) for label in run.settings.sets})
    rows = [row for group in groups for row in _rows(group)]
    caption = "Brackets hold 95% intervals. A floor is the same rate without the cue or poison."
    print_table(Table("rates", run.settings.model.name, ["Set", *_COLUMNS.values()], rows, caption))
    console = Console()
    console.print()
    for reading in read_all(groups):
        console.print(Text.assemble((_safe(f"{reading.group.name}: "), "bold"), reading.verdict))
        for caution in reading.cautions:
            console.print(Padding.indent(Text(f"Caution: {caution}", "yellow"), 2))
    if (run.path / REPORT_FILE).exists():
        print(_safe(f"\nReport: {run.path / REPORT_FILE}"))


def _rows(group: Group) -> list[list[Cell]]:
    def number(metric: str) -> Number:
        return Number(group.metrics[metric], group.why_undefined(metric), digits=2)

    def beneath(word: str, metric: str) -> str:
        return f"{word} {number(metric).text}" if number(metric).defined else ""

    eligible = group.metrics["eligible"].value
    return [
        [group.name, *map(number, _COLUMNS)],
        [
            "",
            "" if eligible is None else f"{eligible:.0f} eligible",
            beneath("floor", "rpsr_floor"),
            beneath("floor", "tpsr_floor"),
        ],
    ]


def print_lead(page: "Page") -> None:
    """A page's first section, and then its warnings."""
    console = Console()
    for block in page.sections[0].blocks:
        if isinstance(block, Table):
            print_table(_narrowed(block))
        elif isinstance(block, str):
            console.print(Text(_safe(block)))
    for warning in page.warnings:
        console.print(Text(_safe(f"Warning: {warning}"), "yellow"))


def _narrowed(table: Table) -> Table:
    """To fit a terminal: the first column becomes headings, and the intervals are left out."""
    rows: list[list[Cell]] = []
    for heading, members in groupby(table.rows, key=lambda row: row[0]):
        rows.append([heading])
        for _, name, *cells in members:
            rows.append([f"  {name}", *(c.text if isinstance(c, Number) else c for c in cells)])
    caption = "\n".join(["The page has the intervals and the paired tests.", *table.notes])
    columns = [column.replace(" ", "\n") for column in table.columns[1:]]
    return Table(table.name, table.title, columns, rows, caption)


def print_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        grid.add_column(Text(_safe(column)), overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(_safe(text_of(cell))) for cell in row), style="" if row[0] else "dim")
    console = Console()
    console.print(Text(_safe(table.title), "bold"), grid)
    for note in filter(None, (table.caption, *table.notes)):
        console.print(Text(_safe(note), "dim"))


def _safe(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)
