"""Figure 7 for `farl compare`. Graphs are built anew, on the questions that the runs share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from farl_core.rates import paired
from farl_study.compare.comparison import Comparison
from farl_study.figures.mechanism import GRAPH_MEASURES, graph_distributions
from farl_study.report.mechanism import graph_mean
from farl_study.report.page import Block, Chart, Section, chart
from farl_study.report.tables import Cell, Number, Rows, Worded, table
from farl_study.results.analysis_folder import AnalysisFolder
from farl_study.results.groups import SetKey
from farl_study.results.mechanism import (
    FEWEST_GRAPHS,
    GraphMeasures,
    GraphResult,
    Unmeasurable,
    read_result,
)


def graphs_section(comparison: Comparison) -> Section | None:
    sets: dict[SetKey, dict[str, tuple[GraphResult, AnalysisFolder]]] = {}
    for run in comparison.runs:
        for label, info in run.folder.settings.sets.items():
            if result := read_result(run.folder, label, GraphResult):
                saved = result, AnalysisFolder(run.folder, label, result.VECTORS)
                sets.setdefault(SetKey(info.name, info.split), {})[run.name] = saved
    blocks: list[Block] = []
    rows: Rows = []
    for where, runs in sets.items():
        if absent := [each.name for each in comparison.runs if each.name not in runs]:
            blocks.append(f"{where.name}: run farl graph on {', '.join(absent)} to include it.")
        if len(runs) < 2:
            continue
        try:
            measures, together = _measure_jointly(runs)
        except Unmeasurable as problem:
            blocks.append(f"No figure for {where.name}. {problem}")
            continue
        first, _ = next(iter(runs.values()))
        for scope in (each for each in comparison.set_scopes if where in each.sets):
            keys = [(key.id, key.digest) for key in scope.questions]
            if len(shared := [measures[key] for key in keys if key in measures]) < FEWEST_GRAPHS:
                blocks.append(f"No figure for {scope.name}: {len(shared)} of them have graphs.")
                continue
            by_run = dict(zip(runs, zip(*shared, strict=True), strict=True))
            number = str(1 + sum(isinstance(block, Chart) for block in blocks))
            about = {"where": scope.name, "n": len(shared), "result": first, "together": together}
            blocks.append(chart("figure7", graph_distributions(by_run), number, **about))
            rows += _rows(scope.cell, by_run, together)
    if rows:
        columns = ["Questions", "Measure", "Run", "Mean", "Difference", "p"]
        blocks.append(table("comparison.graphs", columns, rows, keys=3))
    return Section("Graphs", "The shape of the thoughts", blocks) if blocks else None


def _measure_jointly(
    runs: Mapping[str, tuple[GraphResult, AnalysisFolder]],
) -> tuple[dict[tuple[str, str], list[GraphMeasures]], bool]:
    """Each run's measures, by question id and digest, and whether the runs share their nodes."""
    # scikit-learn is slow to import, and most comparisons have no graphs.
    from farl_study.results.reasoning_graphs import load_vectors, measure_graphs

    results, folders = zip(*runs.values(), strict=True)
    places = [{(t.question_id, t.digest): t.row for t in result.thoughts} for result in results]
    shared = [key for key in places[0] if all(key in rows for rows in places)]
    if len(shared) < FEWEST_GRAPHS:
        raise Unmeasurable(
            f"The runs' graphs share {len(shared)} questions, and need {FEWEST_GRAPHS}. "
            "Run farl graph with a higher --limit and --replace."
        )
    thoughts = [
        [load_vectors(folder, rows[key]) for key in shared]
        for folder, rows in zip(folders, places, strict=True)
    ]
    together = all(folder.settings() == folders[0].settings() for folder in folders)
    groups, first = [list(chain(*thoughts))] if together else thoughts, results[0]
    measured = [m for group in groups for m in measure_graphs(group, first.nodes, first.seed)[0]]
    return {key: measured[at :: len(shared)] for at, key in enumerate(shared)}, together


def _rows(
    scope: Worded, by_run: Mapping[str, Sequence[GraphMeasures]], together: bool
) -> Iterator[list[Cell]]:
    (first, baseline), *others = by_run.items()
    for measure, title in GRAPH_MEASURES.items():
        yield [scope, title, first, graph_mean(baseline, measure), None, None]
        for name, graphs in others:
            both = zip(baseline, graphs, strict=True)
            values = [(getattr(a, measure), getattr(b, measure)) for a, b in both]
            test = paired.mean_difference([b - a for a, b in values if None not in (a, b)])
            estimate, p = test.estimate, test.p
            if not together and measure != "steps":
                # Other clusters shift all of a run's graphs at once, which pairing cannot see.
                estimate, p = replace(estimate, low=None, high=None), None
            difference = Number(estimate, "No pair of graphs has three nodes.", 2, signed=True)
            yield [scope, title, name, graph_mean(graphs, measure), difference, p]
