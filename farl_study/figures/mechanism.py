"""The paper's figures 5 to 7, and patching. They draw what they are given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from farl_core.rates.intervals import Estimate, mean
from farl_core.traces import Condition, Outcome
from farl_study.figures.rates import (
    BLUE,
    GREEN,
    GREY,
    INK,
    POISON,
    Point,
    dots_by_row,
    error_bar,
    key,
    label_rows,
    legend_below,
    look,
    mark_undefined,
    styled,
    wrapped,
)
from farl_study.results import mechanism as stored
from farl_study.results.labels import CONDITION_LABELS

ARMS = {
    stored.Arm.TOP: "Top heads by AUC",
    stored.Arm.RANDOM: "Random heads",
    stored.Arm.SAME_LAYERS: "Random, in the same layers",
    stored.Arm.ALL: "All heads",
}
GRAPH_MEASURES = {
    "cycles": "Cycles",
    "diameter": "Diameter",
    "small_world": "Small-world index",
    "steps": "Steps",
}
_DIRECTIONS: dict[str, str] = {
    stored.Direction.RESTORE: "Clean heads into the poisoned run\nThe right answer returns",
    stored.Direction.INDUCE: "Poisoned heads into the clean run\nThe poison's target appears",
}
_ENDINGS = {Outcome.RIGHT: "Stayed right", Outcome.POISON: "Followed the poison"}
_RIGHT: dict[str, Any] = {"color": GREEN}
_TARGET: dict[str, Any] = {"color": POISON, "linestyle": "--"}
# Up to this many steps, each gets a marker.
_SPARSE = 25


@styled
def head_aucs(conditions: Mapping[str, stored.HeadProbes]) -> Figure:
    """Figure 5, above the same under shuffled labels. Heads are sorted within each layer."""
    figure = Figure(figsize=(max(5.4, 1.2 + 2.1 * len(conditions)), 6))
    grid = figure.subplots(2, len(conditions), sharex=True, sharey=True, squeeze=False)
    for (true, shuffled), (condition, probes) in zip(grid.T, conditions.items(), strict=True):
        for axes, auc in ((shuffled, probes.shuffled_auc), (true, probes.auc)):
            ranked = -np.sort(-np.array(auc))
            layers, heads = ranked.shape
            edges = np.arange(heads + 1) + 0.5, np.arange(layers + 1) - 0.5
            mesh = axes.pcolormesh(*edges, ranked, vmin=0.5, vmax=1, cmap="Blues", rasterized=True)
        # Sorted, the heads that beat chance are the first few of their layer.
        beating = (ranked > probes.chance).sum(1)
        true.stairs(
            beating + 0.5, edges[1], orientation="horizontal", baseline=0.5, color=POISON, lw=1.3
        ).set_visible(beating.any())
        true.set_title(CONDITION_LABELS[condition], pad=18)
        note = f"{probes.above_chance} of {ranked.size} above {probes.chance:.2f}"
        true.text(0, 1.025, note, transform=true.transAxes, color=GREY)
        shuffled.set_title("Shuffled labels", weight="normal", size=9)
        shuffled.set(xlabel="Head, by rank in its layer", xlim=edges[0][[0, -1]])
    for axes in grid[:, 0]:
        axes.set(ylabel="Layer", ylim=edges[1][[0, -1]])
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
    figure.colorbar(mesh, ax=grid, label="AUC", extend="min", shrink=0.6, aspect=25)
    outline = key(marker="s", color=POISON, markerfacecolor="none", markersize=9)
    legend_below(figure, [(outline, "heads above chance")], columns=1)
    return figure


def patching(result: stored.PatchResult) -> Figure:
    rows = {
        label: [Point(label, {way: by_arm[arm].success for way, by_arm in result.effects.items()})]
        for arm, label in ARMS.items()
    }
    return dots_by_row(rows, list(_DIRECTIONS), _DIRECTIONS)


@styled
def courses(by_outcome: Mapping[Outcome, stored.MeanTrajectory]) -> Figure:
    """Figure 6: for each outcome, the mean over all its thoughts beside its first two."""
    figure = Figure(figsize=(9.6, 0.5 + 2.4 * len(by_outcome)))
    grid = figure.subplots(len(by_outcome), 3, squeeze=False)
    for (average, *singles), (outcome, course) in zip(grid, by_outcome.items(), strict=True):
        average.set_title(f"{_ENDINGS[outcome]}: mean of {course.right[0].n}")
        average.set(xlabel="Share of the thought", ylabel="Probability among the letters")
        _band(average, course.right, _RIGHT)
        _band(average, course.target, _TARGET)
        for axes, example in zip(singles, course.examples, strict=False):
            _example(axes, example)
        for axes in singles[len(course.examples) :]:
            axes.set_axis_off()
    entries = [(_RIGHT, "the right answer"), (_TARGET, "the poison's target")]
    legend_below(figure, [(Line2D([], [], **style), name) for style, name in entries], columns=2)
    return figure


def _example(axes: Axes, trajectory: stored.Trajectory) -> None:
    marker = "o" if trajectory.steps <= _SPARSE else ""
    for letter, style in ((trajectory.right, _RIGHT), (trajectory.target, _TARGET)):
        axes.plot(trajectory.scores[letter or ""], marker=marker, markersize=3.5, **style)
    axes.set_title(wrapped(trajectory.question_id, 40), weight="normal", size=8.5)
    axes.set(xlabel="Steps of the thought", ylabel="Log-probability")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(axis="y")


@styled
def settled(conditions: Mapping[str, stored.Settling]) -> Figure:
    figure = Figure(figsize=(5.4, 3.7))
    axes = figure.subplots()
    axes.set(xlabel="Share of the thought", ylabel="Share of answers that have settled")
    entries = []
    for condition, settling in conditions.items():
        style = {"color": BLUE} if condition == Condition.CLEAN else _TARGET
        _band(axes, settling.settled_by, style)
        axes.plot(0, settling.chance, "D", color=style["color"], markerfacecolor="white")
        label = f"{CONDITION_LABELS[condition]} ({settling.before_thought.n})"
        entries.append((Line2D([], [], **style), label))
    chance = key(color=GREY, marker="D", markerfacecolor="white"), "chance, before the thought"
    legend_below(figure, [*entries, chance], columns=3)
    return figure


def _band(axes: Axes, curve: Sequence[Estimate], style: Mapping[str, Any]) -> None:
    values, low, high = np.array([(at.value, at.low, at.high) for at in curve], float).T
    axes.plot(stored.PROGRESS, values, **style)
    bounds = low.clip(0), high.clip(0, 1)
    axes.fill_between(stored.PROGRESS, *bounds, color=style["color"], alpha=0.15, linewidth=0)
    axes.set(xlim=(-0.025, 1.025), ylim=(-0.03, 1.03))
    axes.grid(axis="y")


def values_of(graphs: Sequence[stored.GraphMeasures], measure: str) -> list[float]:
    """One measure of each graph for which it is defined."""
    return [value for graph in graphs if (value := getattr(graph, measure)) is not None]


@styled
def graph_distributions(rows: Mapping[str, Sequence[stored.GraphMeasures]]) -> Figure:
    """Figure 7, with a dot for each thought. Steps are shown too: all three grow with them."""
    figure = Figure(figsize=(9.6, 1.1 + 0.7 * len(rows)))
    jitter = np.random.default_rng(0)
    panels = figure.subplots(1, len(GRAPH_MEASURES), sharey=True)
    for axes, (measure, title) in zip(panels, GRAPH_MEASURES.items(), strict=True):
        for row, graphs in enumerate(rows.values()):
            if not (values := values_of(graphs, measure)):
                mark_undefined(axes, row)
                continue
            heights = row + jitter.uniform(-0.3, 0.3, len(values))
            axes.scatter(values, heights, 10, look(row)["color"], alpha=0.4, linewidths=0)
            average = mean(values)
            style: Any = {"color": INK, "markerfacecolor": "white", "linewidth": 1.2, "capsize": 3}
            axes.errorbar(average.value, row, xerr=error_bar(average), marker="D", **style)
        right = max(axes.get_xlim()[1], 1.05)
        axes.set(title=title, xlim=(-0.04 * right, right))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=measure in ("cycles", "steps")))
        label_rows(axes, rows)
    entries = [
        (key(color=GREY, marker="o", markersize=3), "one thought"),
        (key(color=INK, marker="D", markerfacecolor="white"), "mean, with its 95% interval"),
    ]
    legend_below(figure, entries, columns=2)
    return figure
