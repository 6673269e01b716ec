"""The commands that write pages, tables, figures and recipes. None loads a model."""

import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from farl_core.errors import FarlError
from farl_core.runs.folder import RunFolder
from farl_study.report import is_writable, write_report
from farl_study.report.browser import MAX_QUESTIONS

_FOLDERS = ("recipes", "accelerate_configs")


def report(
    run: Annotated[Path, typer.Argument(help="The --out folder of an audit, finished or not.")],
    export: Annotated[
        Path | None,
        typer.Option(
            help="A folder for the figures (PDF, PNG, SVG), tables (CSV, LaTeX) and traces (CSV)."
        ),
    ] = None,
    max_questions: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="How many questions the trace browser holds, from now on. With 0, no question or "
            "thought enters the page or the export.",
            show_default=f"the last choice, or {MAX_QUESTIONS}",
        ),
    ] = None,
    show_gated: Annotated[
        bool,
        typer.Option(
            "--show-gated",
            help="Show GPQA's questions and the thoughts on them, this once. Do not publish those.",
        ),
    ] = False,
) -> None:
    """Rebuild a run's summary and HTML report from its traces."""
    from farl_study.report.terminal import print_run

    folder = RunFolder.open(run)
    groups = write_report(folder, max_questions=max_questions, show_gated=show_gated, export=export)
    print_run(folder, groups, report_in=None if is_writable(folder) else export)
    if export:
        print(f"Figures, tables and traces: {export}")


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
    """Compare audits with paired tests: the paper's Table 1 and figures, and rates by step."""
    from farl_study.compare.runs import open_runs
    from farl_study.compare.sections import PAGE_FILE, write_comparison
    from farl_study.report.terminal import print_comparison

    compared = open_runs(runs, name or (), family or (), method or (), baseline)
    print_comparison(
        write_comparison(compared, out, allow_different_settings=allow_different_settings)
    )
    print(f"\nComparison: {out / PAGE_FILE}")


def curves(
    folder: Annotated[Path, typer.Argument(help="The --output_dir of a training run.")],
    out: Annotated[
        Path | None, typer.Option(help="The output folder.", show_default="FOLDER/curves")
    ] = None,
) -> None:
    """Draw what a training run logged: accuracy, reward, losses, R-PSR and the need to think."""
    from farl_study.compare.curves import write_curves

    print(*write_curves(folder, out or folder / "curves"), sep="\n")


def recipes() -> None:
    """Write training's recipes/ and accelerate_configs/ into the current folder."""
    package = Path(__file__).parents[2] / "farl_trl"
    # A wheel holds them in the package, and a clone beside it.
    home = package if (package / _FOLDERS[0]).is_dir() else package.parent
    files = [file.relative_to(home) for name in _FOLDERS for file in (home / name).glob("*.yaml")]
    if not files:
        raise FarlError(f"{package} was installed without its recipes. Install FARL again.")
    for file in sorted(files):
        if file.exists():
            print(f"Kept the existing {file}")
        else:
            file.parent.mkdir(exist_ok=True)
            shutil.copyfile(home / file, file)
            print(f"Wrote {file}")
