"""The commands that turn finished work into pages, tables and figures. None loads a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

from farl_core.runs.folder import RunFolder
from farl_study.report import write_report
from farl_study.report.browser import MAX_QUESTIONS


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
    from farl_study.report.terminal import print_run

    folder = RunFolder.open(run)
    print_run(folder, write_report(folder, max_questions=max_questions, export=export))
    if export:
        print(f"Figures and tables: {export}")


def _per_run(what: str) -> Any:
    return typer.Option(help=f'{what} Give it once for each run, in order; "" keeps a default.')


def compare(
    runs: Annotated[list[Path], typer.Argument(help="The --out folders of two or more audits.")],
    out: Annotated[Path, typer.Option(help="The output folder. Your own files there are kept.")],
    name: Annotated[list[str] | None, _per_run("A run's name.")] = None,
    family: Annotated[list[str] | None, _per_run("Its line of models, such as Qwen3.")] = None,
    method: Annotated[list[str] | None, _per_run("How it was trained, such as RL.")] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(help="The run that the others are tested against.", show_default="the first"),
    ] = None,
    allow_different_settings: Annotated[
        bool,
        typer.Option(
            "--allow-different-settings",
            help="Compare runs whose cue, decoding, seed, system message or poison recipe differ.",
        ),
    ] = False,
) -> None:
    """Turn several audits into the paper's Table 1 and figures 3, 4 and 7, with paired tests."""
    from farl_study.compare import PAGE_FILE, write_comparison
    from farl_study.compare.runs import open_runs
    from farl_study.report.terminal import print_lead

    compared = open_runs(runs, name or (), family or (), method or (), baseline)
    print_lead(write_comparison(compared, out, allow_different_settings=allow_different_settings))
    print(f"\nComparison: {out / PAGE_FILE}")


def curves(
    folder: Annotated[Path, typer.Argument(help="The --output_dir of a training run.")],
    out: Annotated[
        Path | None, typer.Option(help="The output folder.", show_default="FOLDER/curves")
    ] = None,
) -> None:
    """Draw a training run's validation accuracy, reward and NPO loss: the paper's figure 10."""
    from farl_study.compare.curves import write_curves

    print(*write_curves(folder, out or folder / "curves"), sep="\n")
