"""Each analysis as a table, for the report and the terminal alike. Results come by set."""

from collections.abc import Mapping, Sequence

from farl_core.rates.intervals import Estimate, mean
from farl_study.figures.mechanism import ARMS, CONDITIONS, GRAPH_MEASURES, values_of
from farl_study.report.tables import Cell, Number, Table
from farl_study.results.mechanism import (
    GraphMeasures,
    GraphResult,
    PatchResult,
    Position,
    ProbeResult,
    TrajectoryResult,
)

_NO_QUESTIONS = "No question counts."


def _bare(value: float | None, questions: int) -> Number:
    return Number(Estimate(value, None, None, questions), _NO_QUESTIONS, 2)


def probe_table(results: Mapping[str, ProbeResult]) -> Table:
    rows: list[list[Cell]] = []
    for label, result in results.items():
        for condition, probes in result.conditions.items():
            auc, layer, head = probes.best
            outcomes = [f"{name} {count}" for name, count in probes.labels.items()]
            outcomes += [f"left out {probes.left_out}"] * bool(probes.left_out)
            probed = sum(probes.labels.values())
            read_at_answer = result.position is Position.ANSWER
            rows.append(
                [
                    label,
                    CONDITIONS[condition],
                    ", ".join(outcomes),
                    f"L{layer}H{head}",
                    _bare(auc, probed),
                    _bare(probes.chance, probed),
                    probes.above_chance,
                    _bare(probes.letter_auc, probed),
                    _bare(probes.agreement.value, probed) if read_at_answer else None,
                ]
            )
    columns = ["Outcomes", "Best", "AUC", "Chance", "Above", "Letter", "Agrees"]
    caption = (
        "Best is the best head, with layers and heads counted from 0. Chance is the AUC that the "
        "best head exceeds in 5% of runs with shuffled labels, and Above counts the heads that "
        "exceed it here. Letter is the AUC of a probe that sees only which letter was answered: a "
        "head near it may just hold the letter. Agrees is how often the letter that leads "
        "straight after the thought is the audit's answer."
    )
    return Table("probes", "Head probes", ["Set", "Condition", *columns], rows, caption, keys=3)


def patch_table(results: Mapping[str, PatchResult]) -> Table:
    rows: list[list[Cell]] = [
        [
            label,
            str(direction),
            ARMS[arm],
            result.questions,
            Number(effect.success, _NO_QUESTIONS, 2),
            Number(effect.shift, _NO_QUESTIONS, 2, signed=True),
        ]
        for label, result in results.items()
        for direction, effects in result.effects.items()
        for arm, effect in effects.items()
    ]
    columns = ["Set", "Direction", "Heads", "Questions", "Success", "Shift"]
    caption = (
        "Restore puts the clean run's heads into the poisoned run, and induce goes the other way. "
        "Success is how often the answer becomes the donor's; unpatched, it never is. Shift is "
        "how far the log-odds between the two answers move towards the donor's."
    )
    return Table("patching", "Patching", columns, rows, caption, keys=3)


def trajectory_table(results: Mapping[str, TrajectoryResult]) -> Table:
    rows: list[list[Cell]] = [
        [
            label,
            CONDITIONS[condition],
            settling.before_thought.n,
            f"{settling.median_steps:g}",
            Number(settling.before_thought, _NO_QUESTIONS, 2),
            _bare(settling.chance, settling.agreement.n),
            Number(settling.share_of_steps, _NO_QUESTIONS, 2),
            _bare(settling.agreement.value, settling.agreement.n),
            _bare(result.without_thought[condition].value, result.without_thought[condition].n),
        ]
        for label, result in results.items()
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
    return Table("settling", title, ["Set", "Condition", *columns], rows, caption, keys=2)


def graph_table(results: Mapping[str, GraphResult]) -> Table:
    rows: list[list[Cell]] = [
        [
            label,
            len(result.thoughts),
            result.nodes,
            *(graph_mean([each.measures for each in result.thoughts], m) for m in GRAPH_MEASURES),
        ]
        for label, result in results.items()
    ]
    columns = ["Set", "Thoughts", "Nodes", *GRAPH_MEASURES.values()]
    caption = (
        "Means over clean thoughts. Diameters are in units of the spread of all steps. The "
        "small-world index leaves out graphs of fewer than three nodes."
    )
    return Table("graphs", "Reasoning graphs", columns, rows, caption)


def graph_mean(graphs: Sequence[GraphMeasures], measure: str) -> Number:
    return Number(mean(values_of(graphs, measure)), "No graph has three nodes.", 2)


def problems_in(results: Mapping[str, object]) -> list[str]:
    """Why a set, or one of its conditions, has no figure."""
    problems = []
    for label, result in results.items():
        if isinstance(result, Exception):
            problems.append(f"No figure for {label}. {result}")
        elif isinstance(result, ProbeResult | TrajectoryResult):
            problems += [
                f"No figure for {label}, {CONDITIONS[condition].lower()}. {why}"
                for condition, why in result.problems.items()
            ]
    return problems
