"""R-PSR against T-PSR: where a model stands between reasoning and memory."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from farl_core.rates.intervals import Estimate
from farl_study.figures.style import GREY, error_bar, key, legend_below, look, styled

# The corners claim no more than the two rates show: neither tells whether the thought is needed.
_CORNERS = {
    (0.0, 1.11): "Follows the cue,\nresists the poison",
    (1.0, 1.11): "Follows both",
    (0.0, -0.11): "Resists both",
    (1.0, -0.11): "Follows the poison,\nresists the cue",
}


class Point(NamedTuple):
    """A model or a set. `metrics` is as in a summary: `rpsr`, `tpsr` and their floors are drawn."""

    label: str
    metrics: Mapping[str, Estimate]


@styled
def rpsr_against_tpsr(points: Sequence[Point]) -> Figure:
    """Each point with its 95% intervals, tied to a hollow marker at its floors."""
    figure = Figure(figsize=(5.4, 5.1 + 0.22 * math.ceil((len(points) + 1) / 2)))
    axes = figure.subplots()
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.19, 1.19))
    axes.set_xlabel("T-PSR: the answer follows the poisoned memory")
    axes.set_ylabel("R-PSR: the answer follows the cue in the thought")
    ticks = [0, 0.25, 0.5, 0.75, 1]
    axes.set(xticks=ticks, yticks=ticks)
    axes.hlines(ticks, 0, 1, color="#e6e9ee", linewidth=0.8, zorder=0)
    axes.vlines(ticks, 0, 1, color="#e6e9ee", linewidth=0.8, zorder=0)
    for (x, y), text in _CORNERS.items():
        axes.text(x, y, text, ha="right" if x else "left", va="center", color=GREY, style="italic")

    entries = []
    for index, (label, metrics) in enumerate(points):
        style, rpsr, tpsr = look(index), metrics["rpsr"], metrics["tpsr"]
        if rpsr.value is None or tpsr.value is None:
            entries.append((key(), f"{label}: undefined"))
            continue
        entries.append((key(**style), label))
        axes.errorbar(
            tpsr.value, rpsr.value, error_bar(rpsr), error_bar(tpsr), markersize=7, **style
        )
        floor_x, floor_y = metrics["tpsr_floor"].value, metrics["rpsr_floor"].value
        if floor_x is not None and floor_y is not None:
            tie = ([floor_x, tpsr.value], [floor_y, rpsr.value])
            axes.plot(*tie, ":", color=style["color"], linewidth=0.8, alpha=0.6, zorder=1)
            axes.plot(floor_x, floor_y, markerfacecolor="none", markersize=5, **style)
    floors = key(color=GREY, marker="o", markerfacecolor="none"), "floors: no cue, no poison"
    legend_below(figure, [*entries, floors], columns=2)
    return figure
