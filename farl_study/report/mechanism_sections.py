"""The report's section for each analysis that has run."""

import re
from collections.abc import Mapping, Sequence

from farl_study.figures import mechanism as figures
from farl_study.report import mechanism_tables as tables
from farl_study.report.page import Block, Chart, Section
from farl_study.report.tables import Table
from farl_study.results.analysed_part import analysed_part
from farl_study.results.mechanism import (
    GraphResult,
    PatchResult,
    Position,
    ProbeResult,
    Result,
    TrajectoryResult,
    read_result,
)
from farl_study.results.run_folder import RunFolder

_CONCLUSION_IN_VIEW = (
    "The thought is in the context there, so a head may only have read its conclusion. For a model "
    "without a thought block, that is the final answer itself."
)
_READ_AT = {
    Position.ANSWER: f"Heads are read at the token that predicts the letter. {_CONCLUSION_IN_VIEW}",
    Position.LAST: (
        "Heads are read at the response's last token. The answer is in the context there, so a "
        "high AUC may only mean that a head has read it."
    ),
}


def probes(run: RunFolder) -> Section | None:
    results = _by_set(run, ProbeResult)
    charts = [
        Chart(
            f"probes-{_stem(label)}",
            f"{label}: how well each head predicts the outcome",
            figures.head_aucs(result.conditions),
            "The paper's figure 5: five-fold AUC of a logistic probe on each head. "
            f"{_READ_AT[result.position]} The lower row is one shuffle of the labels.",
        )
        for label, result in results.items()
    ]
    return _section(
        "Heads", "Which heads predict the outcome?", results, tables.probe_table(results), charts
    )


def patching(run: RunFolder) -> Section | None:
    results = _by_set(run, PatchResult)
    charts = [
        Chart(
            f"patching-{_stem(label)}",
            f"{label}: replacing {result.heads} of {result.of_heads} heads",
            figures.patching(result),
            "Heads are replaced at the token that predicts the letter, after each model's own "
            "thought. They were ranked without the question that is patched, and random ones are "
            f"drawn anew for each. Of the poison's {result.questions + result.left_out} successes, "
            f"{result.left_out} are left out because an unpatched model did not give its audited "
            f"answer there. Bars carry 95% intervals. {_CONCLUSION_IN_VIEW}",
        )
        for label, result in results.items()
    ]
    title = "Do those heads cause the answer?"
    return _section("Patching", title, results, tables.patch_table(results), charts)


def trajectories(run: RunFolder) -> Section | None:
    results, charts = _by_set(run, TrajectoryResult), []
    for label, result in results.items():
        stem = _stem(label)
        caption = (
            "After each paragraph, the thought is closed and the letters are scored. A curve that "
            "starts far above chance is a model that answers before it has reasoned."
        )
        title = f"{label}: when the answer settles"
        charts.append(Chart(f"settling-{stem}", title, figures.settled(result.settling), caption))
        if result.courses:
            caption = (
                "The paper's figure 6: the poisoned model on its own thoughts. The examples are "
                "the first two in the set's shuffled order, and bands are 95% intervals. The "
                "trace browser has each question's own."
            )
            title, figure = f"{label}: thought against poison", figures.courses(result.courses)
            charts.append(Chart(f"trajectories-{stem}", title, figure, caption))
    title = "The answer, step by step"
    return _section("Steps", title, results, tables.trajectory_table(results), charts)


def graphs(run: RunFolder) -> Section | None:
    if not (results := _by_set(run, GraphResult)):
        return None
    rows = {label: [each.measures for each in result.thoughts] for label, result in results.items()}
    readers = ", ".join(dict.fromkeys(result.reader for result in results.values()))
    caption = (
        f"Each line of a clean thought is a step, placed by the hidden states of {readers}. Each "
        "set's steps are clustered into nodes of its own. To set runs side by side, use farl "
        "compare."
    )
    chart = Chart("graphs", "Each thought's graph", figures.graph_distributions(rows), caption)
    title = "The shape of the thoughts"
    return _section("Graphs", title, results, tables.graph_table(results), [chart])


def _by_set(run: RunFolder, kind: type[Result]) -> dict[str, Result]:
    found = {label: read_result(run, label, kind) for label in run.settings.sets}
    return {analysed_part(run, label).name: result for label, result in found.items() if result}


def _stem(name: str) -> str:
    return "-".join(re.findall(r"\w+", name))


def _section(
    name: str,
    title: str,
    results: Mapping[str, object],
    table: Table,
    charts: Sequence[Chart],
) -> Section | None:
    if not results:
        return None
    blocks: list[Block] = [table, *tables.problems_in(results), *charts]
    return Section(name, title, blocks)
