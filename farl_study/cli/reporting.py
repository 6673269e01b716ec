"""The commands that turn finished work into pages, tables and figures. None loads a model."""

from pathlib import Path
from typing import Annotated

import typer

from farl_study.report import write_report
from farl_study.report.browser import MAX_QUESTIONS
from farl_study.run_folder import RunFolder


def report(
    run: Annotated[Path, typer.Argument(help="The --out folder of an audit, finished or not.")],
    export: Annotated[
        Path | None,
        typer.Option(help="Also write the figures as PDF and SVG, and the tables as CSV, here."),
    ] = None,
    max_questions: Annotated[
        int, typer.Option(min=0, help="How many questions the trace browser holds.")
    ] = MAX_QUESTIONS,
) -> None:
    """Rebuild a run's summary and HTML report from its traces."""
    from farl_study.terminal import print_run

    folder = RunFolder.open(run)
    print_run(folder, write_report(folder, max_questions=max_questions, export=export))
    if export:
        print(f"Figures and tables: {export}")
