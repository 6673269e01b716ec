"""The commands that look inside an audited model."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from farl_core.errors import FarlError
from farl_core.seeding import DEFAULT_SEED
from farl_study.results.mechanism import FEWEST_GRAPHS, FEWEST_SHUFFLES, Position

Run = Annotated[Path, typer.Argument(help="The --out folder of an audit.")]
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
    run: Run,
    questions: Sets = None,
    position: Annotated[
        Position,
        typer.Option(help="Read heads just before the letter, or at the last token (the paper)."),
    ] = Position.ANSWER,
    shuffles: Annotated[
        int, typer.Option(min=FEWEST_SHUFFLES, help="How many label shuffles measure chance.")
    ] = FEWEST_SHUFFLES,
    seed: Annotated[int, typer.Option(help="Seeds the folds and shuffles.")] = DEFAULT_SEED,
    model: Model = None,
    trust_remote_code: Trust = False,
    replace: Replace = False,
) -> None:
    """Find the attention heads that predict each perturbation's success: the paper's figure 5."""
    from farl_study.mechanism import probe, session, tables

    request = session.Request(run, questions, model, trust_remote_code, replace)
    measure = partial(probe.probe, position=position, shuffles=shuffles, seed=seed)
    _show(run, session.analyse(request, measure), tables.probe_table)


def patch(
    run: Run,
    questions: Sets = None,
    share: Annotated[float, typer.Option(help="The share of all heads to replace.")] = 0.05,
    seed: Annotated[int, typer.Option(help="Seeds the folds and random heads.")] = DEFAULT_SEED,
    model: Model = None,
    trust_remote_code: Trust = False,
    replace: Replace = False,
) -> None:
    """Swap the top heads, and random ones, between the clean and the poisoned model."""
    if not 0 < share < 1:
        raise FarlError(f"--share lies between 0 and 1, and {share:g} does not. For 5%, give 0.05.")

    from farl_study.mechanism import patch, session, tables

    request = session.Request(run, questions, model, trust_remote_code, replace)
    measure = partial(patch.patch, share=share, seed=seed)
    _show(run, session.analyse(request, measure), tables.patch_table)


def trajectory(
    run: Run,
    questions: Sets = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="A fair sample of this many thoughts per condition.")
    ] = None,
    model: Model = None,
    trust_remote_code: Trust = False,
    replace: Replace = False,
) -> None:
    """Score the answers after each step of a thought, and see when they settle: figure 6."""
    from farl_study.mechanism import session, tables, trajectory

    request = session.Request(run, questions, model, trust_remote_code, replace)
    measure = partial(trajectory.trajectory, limit=limit)
    _show(run, session.analyse(request, measure), tables.trajectory_table)


def graph(
    run: Run,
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
    from farl_study.mechanism import graph, session, tables

    request = session.Request(run, questions, model, trust_remote_code, replace, read_by)
    measure = partial(graph.graph, limit=limit, nodes=nodes, seed=seed)
    _show(run, session.analyse(request, measure), tables.graph_table)


def _show(run: Path, results: Mapping[str, object], tabulate: Callable[[Any], Any]) -> None:
    from farl_study.report import REPORT_FILE
    from farl_study.report.mechanism_tables import problems_in
    from farl_study.report.terminal import print_table

    measured = {name: each for name, each in results.items() if not isinstance(each, Exception)}
    print_table(tabulate(measured))
    print(*problems_in(results), f"\nReport: {run / REPORT_FILE}", sep="\n")
