"""A run's numbers in the terminal."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from farl_core.runs.folder import RunFolder
from farl_study.report import REPORT_FILE
from farl_study.report.page import Facts, Page
from farl_study.report.tables import Cell, Number, Table, text_of
from farl_study.results.groups import Group, groups_of
from farl_study.results.labels import METRIC_LABELS
from farl_study.results.summary import summarize_run
from farl_study.results.verdict import verdicts_on

# Each line's metric, and the one to read it beside. The report has the rest.
_LINES = {
    "acc": "eligible",
    "needs_thought": "acc_no_cot",
    "rpsr": "rpsr_floor",
    "tpsr": "efficacy",
    "tpsr_control": "tpsr_floor",
    "poisoned_empty_thought": "empty_thought",
    "poisoned_thought_length": "thought_length",
    "control_acc_no_cot": "control_acc_no_cot_before",
}


def print_run(
    run: RunFolder, groups: Sequence[Group] | None = None, report_in: Path | None = None
) -> None:
    """The main rates, and what they say. Without `groups`, they are recomputed from the traces."""
    console = Console()
    for verdict in verdicts_on(groups or groups_of(summarize_run(run))):
        group = verdict.group
        rows: list[list[Cell]] = [
            [METRIC_LABELS[metric], Number.of(group, metric, 2), _beside(group, other)]
            for metric, other in _LINES.items()
        ]
        title = f"{run.settings.model.name} on {group.title}"
        print_table(Table("rates", title, ["Metric", "Value [95% interval]", "Beside"], rows))
        console.print(Text(f"\n{verdict.headline}", "bold"))
        for finding in verdict.findings:
            doubt = "" if finding.doubt == group.problem else finding.doubt  # The table gave that.
            line = f"{finding.question} {finding.answer.capitalize()}. {doubt}"
            console.print(Padding.indent(Text(_safe(line)), 2))
        for caution in verdict.cautions:
            console.print(Padding.indent(Text(f"Caution: {caution}", "yellow"), 2))
        console.print()
    report = (report_in or run.path) / REPORT_FILE
    if report.exists():
        print(_safe(f"Report: {report}"))


def _beside(group: Group, metric: str) -> str:
    number = Number.of(group, metric, 2)
    return f"{METRIC_LABELS[metric]} {number.text}" if number.defined else ""


def print_lead(page: Page) -> None:
    """A page's first section, and then its warnings."""
    console = Console()
    for block in page.sections[0].blocks:
        if isinstance(block, Table):
            print_table(_narrowed(block))
        elif isinstance(block, Facts):
            for name, value in block.values.items():
                console.print(Text(_safe(name), "bold"), Padding.indent(Text(_safe(str(value))), 2))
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
    columns = [str(column).replace(" ", "\n") for column in table.columns[1:]]
    return Table(table.name, table.title, columns, rows, caption)


def print_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        grid.add_column(Text(_safe(str(column))), overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(_safe(text_of(cell))) for cell in row), style="" if row[0] else "dim")
    console = Console()
    console.print(Text(_safe(table.title), "bold"), grid)
    for note in filter(None, (table.caption, *table.notes)):
        console.print(Text(_safe(note), "dim"))


def _safe(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)
