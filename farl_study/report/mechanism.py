"""What each analysis inside the model shows: a table, what it lacks, and then its figures."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from farl_core.rates.intervals import Estimate, mean
from farl_core.runs.folder import RunFolder
from farl_study.figures import mechanism as figures
from farl_study.report.page import Block, Section, chart
from farl_study.report.tables import Number, Rows, Worded, set_cell, table
from farl_study.results import mechanism as stored
from farl_study.results.groups import Group
from farl_study.results.labels import CONDITION_LABELS, say


def _probes(results: Mapping[Worded, stored.ProbeResult]) -> Iterator[Block]:
    rows: Rows = []
    for name, result in results.items():
        for condition, probes in result.conditions.items():
            (auc, layer, head), n = probes.best, sum(probes.labels.values())
            counts = probes.labels | {"left out": probes.left_out}
            outcomes = ", ".join(f"{label} {count}" for label, count in counts.items() if count)
            keys = name, CONDITION_LABELS[condition], outcomes, f"L{layer}H{head}"
            best, chance, letter = (_bare(a, n) for a in (auc, probes.chance, probes.letter_auc))
            agrees = _bare(probes.agreement.value, n) if probes.agreement.n else None
            rows.append([*keys, best, chance, probes.above_chance, letter, agrees])
    columns = ["Outcomes", "Best", "AUC", "Chance", "Above", "Letter", "Agrees"]
    yield table("report.probes", ["Set", "Condition", *columns], rows, keys=3)
    yield from _problems(results)
    for name, result in results.items():
        yield _chart("probes", figures.head_aucs(result.conditions), name, result)


def _patching(results: Mapping[Worded, stored.PatchResult]) -> Iterator[Block]:
    rows: Rows = []
    for name, result in results.items():
        for direction, effects in result.effects.items():
            for arm, effect in effects.items():
                numbers = _number(effect.success), _number(effect.shift, signed=True)
                rows.append([name, str(direction), figures.ARMS[arm], result.questions, *numbers])
    columns = ["Set", "Direction", "Heads", "Questions", "Success", "Shift"]
    yield table("report.patching", columns, rows, keys=3)
    for name, result in results.items():
        yield _chart("patching", figures.patching(result), name, result)


def _trajectories(results: Mapping[Worded, stored.TrajectoryResult]) -> Iterator[Block]:
    rows: Rows = [
        [
            name,
            CONDITION_LABELS[condition],
            settling.before_thought.n,
            f"{settling.median_steps:g}",
            _number(settling.before_thought),
            _bare(settling.chance, settling.agreement.n),
            _number(_within(settling.share_of_steps, 1)),
            _bare(settling.agreement.value, settling.agreement.n),
            _bare(result.without_thought[condition].value, result.without_thought[condition].n),
        ]
        for name, result in results.items()
        for condition, settling in result.settling.items()
    ]
    columns = ["Count", "Steps", "Settled before", "Chance", "Settles at", "Agrees", "Empty"]
    yield table("report.settling", ["Set", "Condition", *columns], rows, keys=2)
    yield from _problems(results)
    for name, result in results.items():
        yield _chart("settling", figures.settled(result.settling), name, result)
        if result.courses:
            yield _chart("trajectories", figures.courses(result.courses), name, result)


def _graphs(results: Mapping[Worded, stored.GraphResult]) -> Iterator[Block]:
    by_set = {name: [each.measures for each in result.thoughts] for name, result in results.items()}
    measures = figures.GRAPH_MEASURES
    rows: Rows = [
        [name, len(graphs), results[name].nodes, *(graph_mean(graphs, each) for each in measures)]
        for name, graphs in by_set.items()
    ]
    yield table("report.graphs", ["Set", "Thoughts", "Nodes", *measures.values()], rows)
    figure = figures.graph_distributions({str(name): each for name, each in by_set.items()})
    yield chart("graphs", figure, results=results.values())


# For each kind of result: its section's name and title, and its blocks from the results by set.
_SHOWN: dict[type[stored.AnyResult], tuple[str, str, Callable[..., Iterator[Block]]]] = {
    stored.ProbeResult: ("Heads", "Which heads predict the outcome?", _probes),
    stored.PatchResult: ("Patching", "Do those heads cause the answer?", _patching),
    stored.TrajectoryResult: ("Steps", "The answer, step by step", _trajectories),
    stored.GraphResult: ("Graphs", "The shape of the thoughts", _graphs),
}


def sections(run: RunFolder, groups: Sequence[Group]) -> Iterator[Section]:
    """One for each analysis that has finished on any set. An outdated result is not shown."""
    for kind, (name, title, _) in _SHOWN.items():
        found = {
            label: r for label in run.settings.sets if (r := stored.read_result(run, label, kind))
        }
        grown = [
            each for each in found if stored.AnalysisFolder(run, each, kind.ANALYSIS).is_outdated()
        ]
        results = {label: result for label, result in found.items() if label not in grown}
        notes = (say("notes.outdated", label=label, command=kind.ANALYSIS) for label in grown)
        if found:
            blocks = section_of(results, groups).blocks if results else []
            yield Section(name, title, [*blocks, *notes])


def section_of(results: Mapping[str, stored.AnyResult], groups: Sequence[Group]) -> Section:
    """From one analysis's results, by the sets' labels."""
    [(name, title, blocks)] = {_SHOWN[type(result)] for result in results.values()}
    named = {set_cell(stored.analysed_part(groups, label)): each for label, each in results.items()}
    return Section(name, title, list(blocks(named)))


def graph_mean(graphs: Sequence[stored.GraphMeasures], measure: str) -> Number:
    return Number(_within(mean(figures.values_of(graphs, measure))), "No graph has three nodes.", 2)


def _within(average: Estimate, most: float = math.inf) -> Estimate:
    """Student's interval, without the part that no share or count can reach."""
    low, high = average.low, average.high
    return replace(average, low=low and max(low, 0), high=high and min(high, most))


def _number(estimate: Estimate, signed: bool = False) -> Number:
    return Number(estimate, "No question counts.", 2, signed)


def _bare(value: float | None, questions: int) -> Number:
    return _number(Estimate(value, None, None, questions))


def _problems(
    results: Mapping[Worded, stored.ProbeResult | stored.TrajectoryResult],
) -> Iterator[str]:
    for name, result in results.items():
        for condition, why in result.problems.items():
            yield f"No figure for {name}, {CONDITION_LABELS[condition].lower()}. {why}"


def _chart(key: str, figure: Figure, where: Worded, result: stored.AnyResult) -> Block:
    return chart(key, figure, str(where.value), where=where, result=result)
