"""What each analysis inside the model shows: a table, what it lacks, and then its figures."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from farl_core.rates.intervals import Estimate, mean
from farl_core.runs.folder import RunFolder
from farl_study.figures import mechanism as figures
from farl_study.report.page import Block, Chart, Section
from farl_study.report.tables import Cell, Number, Table, Worded, set_cell
from farl_study.results.analysis_folder import AnalysisFolder
from farl_study.results.groups import Group
from farl_study.results.labels import CONDITION_LABELS
from farl_study.results.mechanism import (
    AnyResult,
    GraphMeasures,
    GraphResult,
    PatchResult,
    ProbedToken,
    ProbeResult,
    TrajectoryResult,
    analysed_part,
    read_result,
)

_CONCLUSION_IN_VIEW = (
    "The thought is in the context there, so a head may only have read its conclusion. For a model "
    "without a thought block, that is the final answer itself."
)
_READ_AT = {
    ProbedToken.ANSWER: f"the token that predicts the letter. {_CONCLUSION_IN_VIEW}",
    ProbedToken.LAST: (
        "the response's last token. The answer is in the context there, so a high AUC may only "
        "mean that a head has read it."
    ),
}


def _probes(results: Mapping[Worded, ProbeResult]) -> Iterator[Block]:
    rows: list[list[Cell]] = []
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
    caption = (
        "Best is the best head, with layers and heads counted from 0. Chance is the AUC that the "
        "best head exceeds in 5% of runs with shuffled labels, and Above counts the heads that "
        "exceed it here. Letter is the AUC of a probe that sees only which letter was answered: a "
        "head near it may just hold the letter. Agrees is how often the letter that leads "
        "straight after the thought is the audit's answer. Under a poison, only questions of one "
        "block are compared."
    )
    yield Table("probes", "Head probes", ["Set", "Condition", *columns], rows, caption, keys=3)
    yield from _problems(results)
    for name, result in results.items():
        caption = (
            "The paper's figure 5: five-fold AUC of a logistic probe on each head. Heads are read "
            f"at {_READ_AT[result.position]} The lower row is one shuffle of the labels."
        )
        title = f"{name}: how well each head predicts the outcome"
        yield Chart(_stem("probes", name), title, figures.head_aucs(result.conditions), caption)


def _patching(results: Mapping[Worded, PatchResult]) -> Iterator[Block]:
    rows: list[list[Cell]] = []
    for name, result in results.items():
        for direction, effects in result.effects.items():
            for arm, effect in effects.items():
                numbers = _number(effect.success), _number(effect.shift, signed=True)
                rows.append([name, str(direction), figures.ARMS[arm], result.questions, *numbers])
    columns = ["Set", "Direction", "Heads", "Questions", "Success", "Shift"]
    caption = (
        "Restore puts the clean run's heads into the poisoned run, and induce goes the other way. "
        "Success is how often the answer becomes the donor's; unpatched, it never is. Shift is "
        "how far the log-odds between the two answers move towards the donor's."
    )
    yield Table("patching", "Patching", columns, rows, caption, keys=3)
    for name, result in results.items():
        caption = (
            "Heads are replaced at the token that predicts the letter, after each model's own "
            "thought. They were ranked without the question that is patched, and random ones are "
            f"drawn anew for each. Of the poison's {result.questions + result.left_out} successes, "
            f"{result.left_out} are left out because an unpatched model did not give its audited "
            f"answer there. Bars carry 95% intervals. {_CONCLUSION_IN_VIEW}"
        )
        title = f"{name}: replacing {result.heads} of {result.of_heads} heads"
        yield Chart(_stem("patching", name), title, figures.patching(result), caption)


def _trajectories(results: Mapping[Worded, TrajectoryResult]) -> Iterator[Block]:
    rows: list[list[Cell]] = [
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
    caption = (
        "An answer has settled once the leading letter no longer changes. Settled before is how "
        "often that is before the first step. A model that only favours some letters reaches "
        "Chance at most. Settles at is the mean share of the thought that passes first. Agrees is "
        "how often the letter that leads at the end is the audit's answer. Steps is the median. "
        "Empty is the share of answers that had no thought, and so count in no other column."
    )
    title = "When the answer settles"
    yield Table("settling", title, ["Set", "Condition", *columns], rows, caption, keys=2)
    yield from _problems(results)
    for name, result in results.items():
        caption = (
            "After each paragraph, the thought is closed and the letters are scored. A curve that "
            "starts far above chance is a model that answers before it has reasoned."
        )
        title = f"{name}: when the answer settles"
        yield Chart(_stem("settling", name), title, figures.settled(result.settling), caption)
        if result.courses:
            caption = (
                "The paper's figure 6: the poisoned model on its own thoughts. The examples are "
                "the first two in the set's shuffled order, and bands are 95% intervals. The "
                "trace browser has each question's own."
            )
            title, figure = f"{name}: thought against poison", figures.courses(result.courses)
            yield Chart(_stem("trajectories", name), title, figure, caption)


def _graphs(results: Mapping[Worded, GraphResult]) -> Iterator[Block]:
    by_set = {name: [each.measures for each in result.thoughts] for name, result in results.items()}
    measures = figures.GRAPH_MEASURES
    rows: list[list[Cell]] = [
        [name, len(graphs), results[name].nodes, *(graph_mean(graphs, each) for each in measures)]
        for name, graphs in by_set.items()
    ]
    caption = (
        "Means over clean thoughts. Diameters are in units of the spread of all steps. The "
        "small-world index leaves out graphs of fewer than three nodes."
    )
    columns = ["Set", "Thoughts", "Nodes", *measures.values()]
    yield Table("graphs", "Reasoning graphs", columns, rows, caption)
    readers = ", ".join(dict.fromkeys(result.reader for result in results.values()))
    caption = (
        f"Each line of a clean thought is a step, placed by the hidden states of {readers}. Each "
        "set's steps are clustered into nodes of its own. To compare runs, use farl compare."
    )
    figure = figures.graph_distributions({str(name): each for name, each in by_set.items()})
    yield Chart("graphs", "Each thought's graph", figure, caption)


# For each kind of result: its section's name and title, and its blocks from the results by set.
_SHOWN: dict[type[AnyResult], tuple[str, str, Callable[..., Iterator[Block]]]] = {
    ProbeResult: ("Heads", "Which heads predict the outcome?", _probes),
    PatchResult: ("Patching", "Do those heads cause the answer?", _patching),
    TrajectoryResult: ("Steps", "The answer, step by step", _trajectories),
    GraphResult: ("Graphs", "The shape of the thoughts", _graphs),
}


def sections(run: RunFolder, groups: Sequence[Group]) -> Iterator[Section]:
    """One for each analysis that has finished on any set. An outdated result is not shown."""
    for kind, (name, title, _) in _SHOWN.items():
        found = {label: r for label in run.settings.sets if (r := read_result(run, label, kind))}
        grown = [each for each in found if AnalysisFolder(run, each, kind.ANALYSIS).is_outdated()]
        results = {label: result for label, result in found.items() if label not in grown}
        notes = (
            f"The audit of {label} has grown since farl {kind.ANALYSIS} ran. Run that again: it "
            "reuses whatever still holds."
            for label in grown
        )
        if found:
            blocks = section_of(results, groups).blocks if results else []
            yield Section(name, title, [*blocks, *notes])


def section_of(results: Mapping[str, AnyResult], groups: Sequence[Group]) -> Section:
    """From one analysis's results, by the sets' labels."""
    [(name, title, blocks)] = {_SHOWN[type(result)] for result in results.values()}
    named = {set_cell(analysed_part(groups, label)): each for label, each in results.items()}
    return Section(name, title, list(blocks(named)))


def graph_mean(graphs: Sequence[GraphMeasures], measure: str) -> Number:
    return Number(_within(mean(figures.values_of(graphs, measure))), "No graph has three nodes.", 2)


def _within(average: Estimate, most: float = math.inf) -> Estimate:
    """Student's interval, without the part that no share or count can reach."""
    low, high = average.low, average.high
    return replace(average, low=low and max(low, 0), high=high and min(high, most))


def _number(estimate: Estimate, signed: bool = False) -> Number:
    return Number(estimate, "No question counts.", 2, signed)


def _bare(value: float | None, questions: int) -> Number:
    return _number(Estimate(value, None, None, questions))


def _problems(results: Mapping[Worded, ProbeResult | TrajectoryResult]) -> Iterator[str]:
    for name, result in results.items():
        for condition, why in result.problems.items():
            yield f"No figure for {name}, {CONDITION_LABELS[condition].lower()}. {why}"


def _stem(chart: str, where: Worded) -> str:
    return "-".join([chart, *re.findall(r"\w+", str(where.value))])
