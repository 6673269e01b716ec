"""A run's numbers in the terminal."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from farl_core.runs.folder import RunFolder
from farl_study.report import REPORT_FILE
from farl_study.report.page import Page
from farl_study.report.tables import Cell, Number, Table, text_of
from farl_study.results.groups import Group
from farl_study.results.labels import printable
from farl_study.results.verdict import verdict_on

# The report has the rest.
_LINES = "acc recalled needs_thought rpsr tpsr_net tpsr tpsr_control per override efficacy"


def print_run(run: RunFolder, groups: Sequence[Group], report_in: Path | None = None) -> None:
    """The main rates and the verdicts. `groups` is what `write_report` returned."""
    for group in groups:
        numbers = {m: Number.of(group, m, 2) for m in _LINES.split() if group.measures(m)}
        rows: list[list[Cell]] = [[group.label_of(m), n, n.estimate.n] for m, n in numbers.items()]
        columns = ["Metric", "Value [95% interval]", "Questions"]
        print_table(Table("rates", f"{run.settings.model.name} on {group.title}", columns, rows))
        _print(f"\n{verdict_on(group)}\n")
    _print(f"Report: {(report_in or run.path) / REPORT_FILE}", soft_wrap=True)


def print_comparison(page: Page) -> None:
    """The first table, turned so that each run is a column, and then which model differs."""
    blocks = page.sections[0].blocks
    table = next(block for block in blocks if isinstance(block, Table))
    for questions, rows in groupby(table.rows, key=itemgetter(0)):
        _, runs, *rates = zip(table.columns, *rows, strict=True)
        print_table(Table(table.name, str(questions), runs, rates))
    for block in blocks:
        if isinstance(block, dict):
            _print("".join(f"\n{name}\n{value}\n" for name, value in block.items()))
        elif isinstance(block, str):
            _print(block)
    for warning in page.warnings:
        _print(f"Warning: {warning}", "yellow")


def print_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        grid.add_column(Text(printable(str(column))), overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(printable(text_of(cell))) for cell in row))
    _print(table.title, "bold")
    Console().print(grid)
    for note in filter(None, (table.caption, *table.notes)):
        _print(note, "dim")


def _print(text: str, style: str = "", soft_wrap: bool = False) -> None:
    Console().print(Text("\n".join(map(printable, text.split("\n"))), style), soft_wrap=soft_wrap)
