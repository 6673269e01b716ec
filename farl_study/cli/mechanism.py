"""The commands that look inside an audited model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from farl_core.errors import FarlError
from farl_core.runs.folder import SETTINGS_FILE, RunFolder
from farl_core.seeding import DEFAULT_SEED
from farl_core.traces.storage import claim_folder
from farl_study.results.mechanism import FEWEST_GRAPHS, FEWEST_SHUFFLES, AnyResult, ProbedToken

if TYPE_CHECKING:
    from farl_study.mechanism.audited import AuditedSet

RunArgument = Annotated[Path, typer.Argument(help="The --out folder of an audit.")]
Sets = Annotated[
    str | None, typer.Option(help="Some of its sets, with commas between.", show_default="all")
]
Model = Annotated[str | None, typer.Option(help="Where the audited weights are, if they moved.")]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
]
Replace = Annotated[
    bool, typer.Option("--replace", help="Discard this analysis if it has other settings.")
]


def probe(
    run: RunArgument,
    questions: Sets = None,
    position: Annotated[
        ProbedToken,
        typer.Option(help="Read heads just before the letter, or at the last token (the paper)."),
    ] = ProbedToken.ANSWER,
    shuffles: Annotated[
        int, typer.Option(min=FEWEST_SHUFFLES, help="How many label shuffles measure chance.")
    ] = FEWEST_SHUFFLES,
    seed: Annotated[int, typer.Option(help="Seeds the folds and shuffles.")] = DEFAULT_SEED,
    model: Model = None,
    trust_remote_code: Trust = False,
    replace: Replace = False,
) -> None:
    """Find the attention heads that predict each perturbation's success: the paper's figure 5."""
    from farl_study.mechanism.heads import probe

    measure = partial(probe, position=position, shuffles=shuffles, seed=seed)
    _analyse(measure, run, questions, model, trust_remote_code, replace)


def patch(
    run: RunArgument,
    questions: Sets = None,
    share: Annotated[float, typer.Option(min=0, max=1, help="The share of heads to swap.")] = 0.05,
    seed: Annotated[int, typer.Option(help="Seeds the folds and random heads.")] = DEFAULT_SEED,
    model: Model = None,
    trust_remote_code: Trust = False,
    replace: Replace = False,
) -> None:
    """Swap the top heads, and random ones, between the clean and the poisoned model."""
    from farl_study.mechanism.heads import patch

    measure = partial(patch, share=share, seed=seed)
    _analyse(measure, run, questions, model, trust_remote_code, replace)


def trajectory(
    run: RunArgument,
    questions: Sets = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="A fair sample of this many thoughts per condition.")
    ] = None,
    model: Model = None,
    trust_remote_code: Trust = False,
    replace: Replace = False,
) -> None:
    """Score the answers after each step of a thought, and see when they settle: figure 6."""
    from farl_study.mechanism.trajectory import trajectory

    _analyse(partial(trajectory, limit=limit), run, questions, model, trust_remote_code, replace)


def graph(
    run: RunArgument,
    questions: Sets = None,
    limit: Annotated[
        int, typer.Option(min=FEWEST_GRAPHS, help="A fair sample of this many thoughts per set.")
    ] = 100,
    nodes: Annotated[int, typer.Option(min=3, help="How many clusters the steps fall into.")] = 200,
    read_by: Annotated[
        Path | None,
        typer.Option(help="Place the steps by this run's model, so that runs can share nodes."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the clustering.")] = DEFAULT_SEED,
    model: Model = None,
    trust_remote_code: Trust = False,
    replace: Replace = False,
) -> None:
    """Measure each thought's cycles, diameter and small-world index, for the paper's figure 7."""
    from farl_study.mechanism.graph import graph

    measure = partial(graph, limit=limit, nodes=nodes, seed=seed)
    _analyse(measure, run, questions, model, trust_remote_code, replace, read_by)


def _analyse(
    measure: Callable[["AuditedSet"], AnyResult],
    path: Path,
    questions: str | None,
    moved_to: str | None,
    trust_remote_code: bool,
    replace: bool,
    read_by: Path | None = None,
) -> None:
    import torch

    from farl_study.mechanism.audited import AuditedModel, AuditedSet, measure_each
    from farl_study.report import REPORT_FILE, mechanism, terminal, write_report
    from farl_study.report.tables import Table

    run = RunFolder.open(path)
    labels = [name.strip() for name in (questions or "").split(",") if name.strip()]
    if unknown := [label for label in labels if label not in run.settings.sets]:
        raise FarlError(f"{path} has no set {unknown[0]}, only {', '.join(run.settings.sets)}.")
    model = AuditedModel(RunFolder.open(read_by or path), moved_to, trust_remote_code)
    try:
        with claim_folder(run.path, SETTINGS_FILE):
            results, problems = measure_each(
                labels or run.settings.sets, lambda at: measure(AuditedSet(run, at, model, replace))
            )
    except torch.OutOfMemoryError as error:
        raise FarlError(
            "The GPU ran out of memory. This analysis needs the whole model and one trace on a "
            "single GPU. Finished work is kept: free that GPU or use a larger one, and run again."
        ) from error
    # A discarded analysis must leave the report, even if nothing takes its place.
    groups = write_report(run) if results or replace else []
    lacking = [f"No figure for {label}. {why}" for label, why in problems.items()]
    if not results:
        raise FarlError("\n".join(lacking))
    for block in mechanism.section_of(results, groups).blocks:
        if isinstance(block, Table):
            terminal.print_table(block)
        elif isinstance(block, str):
            print(block)
    print(*lacking, f"\nReport: {path / REPORT_FILE}", sep="\n")
