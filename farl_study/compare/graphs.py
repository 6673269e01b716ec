"""Figure 7 for `farl compare`. Graphs are built anew, on the questions that the runs share."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from farl_core.rates import paired
from farl_study.compare.comparison import Comparison
from farl_study.compare.entrants import Entrant
from farl_study.compare.scores import SetKey
from farl_study.figures.mechanism import GRAPH_MEASURES, graph_distributions
from farl_study.report.mechanism_tables import graph_mean
from farl_study.report.page import Block, Chart, Section
from farl_study.report.tables import Cell, Number, Table
from farl_study.results.analysis_folder import Store
from farl_study.results.mechanism import (
    FEWEST_GRAPHS,
    STEP_VECTORS,
    GraphMeasures,
    GraphResult,
    Unmeasurable,
    read_result,
)

_TOGETHER = (
    "One model, {reader}, read every run's thoughts, and all their steps are clustered together "
    "into {nodes} nodes. So a difference lies in the thoughts."
)
_APART = (
    "The runs' thoughts were read by different models, or under different prompts or dtypes. So "
    "each run's steps are clustered apart, into {nodes} nodes. A difference may then lie in the "
    "hidden states or the clusters rather than the thoughts, and gets no interval or test. For "
    "those, give farl graph the same --read-by for every run, with --replace."
)


class Graphed(NamedTuple):
    """One run's graphs of one set."""

    entrant: Entrant
    label: str
    result: GraphResult


class Joint(NamedTuple):
    """`measures` goes by question id and digest, then run name. `how` tells of the clusters."""

    measures: dict[tuple[str, str], dict[str, GraphMeasures]]
    how: str
    together: bool


def graphs_section(comparison: Comparison) -> Section | None:
    blocks: list[Block] = []
    rows: list[list[Cell]] = []
    charts = 0
    for where, runs in _graphed_sets(comparison.entrants).items():
        names = [each.entrant.name for each in runs]
        if absent := [each.name for each in comparison.entrants if each.name not in names]:
            blocks.append(f"{where.name}: run farl graph on {', '.join(absent)} to include it.")
        if len(runs) < 2:
            continue
        try:
            joint = measure_jointly(runs)
        except Unmeasurable as problem:
            blocks.append(f"No figure for {where.name}. {problem}")
            continue
        for scope in (each for each in comparison.set_scopes if where in each.sets):
            keys = [(key.id, key.digest) for key in scope.questions]
            shared = [joint.measures[key] for key in keys if key in joint.measures]
            if len(shared) < FEWEST_GRAPHS:
                blocks.append(f"No figure for {scope.name}: {len(shared)} of them have graphs.")
                continue
            by_run = {name: [each[name] for each in shared] for name in names}
            charts += 1
            caption = f"The paper's figure 7, on {len(shared)} shared questions. {joint.how}"
            title, figure = f"{scope.name}: reasoning graphs", graph_distributions(by_run)
            blocks.append(Chart(f"figure7-{charts}", title, figure, caption))
            rows += _rows(scope.name, by_run, joint.together)
    if rows:
        columns = ["Questions", "Measure", "Run", "Mean", "Difference", "p"]
        caption = (
            "Each difference is from the run at the top of its group, paired by question, with "
            "Student's 95% interval. It leaves out how the clusters would vary with the seed."
        )
        blocks.append(Table("graphs", "Graph measures", columns, rows, caption, keys=3))
    return Section("Graphs", "The shape of the thoughts", blocks) if blocks else None


def measure_jointly(runs: Sequence[Graphed]) -> Joint:
    """Every run gets the same questions, and the first one's number of nodes and seed."""
    # scikit-learn is slow to import, and most comparisons have no graphs.
    from farl_study.results.reasoning_graphs import load_vectors, measure_graphs

    places = [{(t.question_id, t.digest): t.row for t in run.result.thoughts} for run in runs]
    shared = [key for key in places[0] if all(key in rows for rows in places)]
    if len(shared) < FEWEST_GRAPHS:
        raise Unmeasurable(
            f"The runs' graphs share {len(shared)} questions, and need {FEWEST_GRAPHS}. "
            "Run farl graph with a higher --limit and --replace."
        )
    stores = [Store.of(run.entrant.run, run.label, STEP_VECTORS) for run in runs]
    thoughts = [
        [load_vectors(store.folder, rows[key]) for key in shared]
        for store, rows in zip(stores, places, strict=True)
    ]
    first = runs[0].result
    together = all(store.settings() == stores[0].settings() for store in stores)
    groups = [[thought for run in thoughts for thought in run]] if together else thoughts
    measured = (m for group in groups for m in measure_graphs(group, first.nodes, first.seed)[0])
    by_run = {run.entrant.name: list(islice(measured, len(shared))) for run in runs}
    return Joint(
        {key: {name: each[at] for name, each in by_run.items()} for at, key in enumerate(shared)},
        (_TOGETHER if together else _APART).format(reader=first.reader, nodes=first.nodes),
        together,
    )


def _graphed_sets(entrants: Sequence[Entrant]) -> dict[SetKey, list[Graphed]]:
    sets: dict[SetKey, list[Graphed]] = {}
    for entrant in entrants:
        for label, info in entrant.run.settings.sets.items():
            if result := read_result(entrant.run, label, GraphResult):
                graphed = Graphed(entrant, label, result)
                sets.setdefault(SetKey(info.name, info.split), []).append(graphed)
    return sets


def _rows(
    scope: str, by_run: dict[str, list[GraphMeasures]], together: bool
) -> Iterator[list[Cell]]:
    (first, baseline), *others = by_run.items()
    for measure, title in GRAPH_MEASURES.items():
        yield [scope, title, first, graph_mean(baseline, measure), None, None]
        for name, graphs in others:
            both = zip(baseline, graphs, strict=True)
            values = [(getattr(a, measure), getattr(b, measure)) for a, b in both]
            pairs = [pair for pair in values if None not in pair]
            test = paired.mean_difference([a for a, _ in pairs], [b for _, b in pairs])
            estimate, p = test.estimate, test.p
            if not together and measure != "steps":
                # Other clusters shift all of a run's graphs at once, which pairing cannot see.
                estimate, p = replace(estimate, low=None, high=None), None
            difference = Number(estimate, "No pair of graphs has three nodes.", 2, signed=True)
            yield [scope, title, name, graph_mean(graphs, measure), difference, p]
