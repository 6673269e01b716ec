"""Several models' rates, by domain, method, size and step, and a training's curves."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from farl_core.rates.intervals import Estimate
from farl_study.figures.rates import Point, mark_undefined, rows_figure
from farl_study.figures.style import BLUE, error_bar, key, legend_below, look, styled, wrapped
from farl_study.results.labels import METRIC_LABELS

# Up to this many points of a curve, each gets a marker.
_SPARSE = 40


class Placed(NamedTuple):
    """A model at its size or step. Those whose points have one label are joined by a line."""

    at: float
    point: Point


@styled
def dots_by_row(rows: Mapping[str, Sequence[Point]], metrics: Sequence[str]) -> Figure:
    """A panel for each metric. Every row holds the same series, in the same order."""
    series = [point.label for point in next(iter(rows.values()))]
    height = max(0.46, 0.13 * len(series) + 0.12)
    figure = rows_figure(list(rows), [METRIC_LABELS[m] for m in metrics], height)
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(series) // 4))
    for axes, metric in zip(figure.axes, metrics, strict=True):
        for row, points in enumerate(rows.values()):
            if all(point.metrics[metric].value is None for point in points):
                mark_undefined(axes, row)
            for index, point in enumerate(points):
                at = row + 0.72 * ((index + 0.5) / len(points) - 0.5)
                if (rate := point.metrics[metric]).value is not None:
                    axes.errorbar(rate.value, at, xerr=error_bar(rate), **_dot(index))
        axes.set_xlim(left=min(0, axes.dataLim.x0))  # A net rate can be negative.
    legend_below(figure, [(key(**look(i)), name) for i, name in enumerate(series)], columns=4)
    return figure


def _dot(index: int) -> dict[str, Any]:
    return {"markersize": 4.5, "linewidth": 1, "clip_on": False, "zorder": 3, **look(index)}


@styled
def by_size(rows: Mapping[str, Sequence[Placed]], metrics: Sequence[str]) -> Figure:
    """A row of panels for each kind of question, with parameters on a logarithmic axis."""
    sizes = [each.at for each in next(iter(rows.values()))]
    # Models of one size stand slightly apart, so that each one's interval can be seen.
    nudges = [
        (sizes[:at].count(size) + 0.5) / sizes.count(size) - 0.5 for at, size in enumerate(sizes)
    ]
    apart = {
        name: [
            Placed(each.at * 1.5**nudge, each.point)
            for each, nudge in zip(models, nudges, strict=True)
        ]
        for name, models in rows.items()
    }
    figure = _line_grid(apart, metrics, "Parameters")
    first, short = figure.axes[0], EngFormatter(sep="")
    first.set(xscale="log", xlim=(min(sizes) / 3.2, max(sizes) * 3.2))
    first.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    first.xaxis.set_major_formatter(lambda size, _: short(size).replace("G", "B"))
    first.minorticks_off()
    return figure


@styled
def by_step(rows: Mapping[str, Sequence[Placed]], metrics: Sequence[str]) -> Figure:
    """A row of panels for each kind of question."""
    figure = _line_grid(rows, metrics, "Step")
    figure.axes[0].xaxis.set_major_locator(MaxNLocator(4, integer=True))
    return figure


def _line_grid(rows: Mapping[str, Sequence[Placed]], metrics: Sequence[str], across: str) -> Figure:
    series = list(dict.fromkeys(each.point.label for each in next(iter(rows.values()))))
    figure = Figure(figsize=(9.6, 0.9 + 1.8 * len(rows) + 0.2 * (len(series) // 3)))
    grid = figure.subplots(len(rows), len(metrics), sharex=True, sharey=True, squeeze=False)
    for row, (name, models) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(wrapped(name, 22))
        for axes, metric in zip(row, metrics, strict=True):
            axes.grid(axis="y")
            for index, label in enumerate(series):
                line = {at: point.metrics[metric] for at, point in models if point.label == label}
                _line(axes, line, index)
    grid[0, 0].set_ylim(min(0, *(axes.dataLim.y0 for axes in grid.flat)), 1)
    for top, bottom, metric in zip(grid[0], grid[-1], metrics, strict=True):
        top.set_title(METRIC_LABELS[metric])
        bottom.set_xlabel(across)
    legend_below(figure, [(key(**look(i)), name) for i, name in enumerate(series)], columns=3)
    return figure


def _line(axes: Axes, rates: Mapping[float, Estimate], index: int) -> None:
    values = {at: value for at in sorted(rates) if (value := rates[at].value) is not None}
    for at, value in values.items():
        axes.errorbar(at, value, yerr=error_bar(rates[at]), **_dot(index))
    axes.plot(list(values), list(values.values()), color=look(index)["color"], linewidth=1)


@styled
def training_curves(curves: Mapping[str, Mapping[int, float]], shares: Collection[str]) -> Figure:
    """The paper's figure 10, from values by title and step. The `shares` lie between 0 and 1."""
    rows = math.ceil(len(curves) / 3)
    columns = math.ceil(len(curves) / rows)
    figure = Figure(figsize=(3.2 * columns, 2.9 * rows))
    for place, (title, curve) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, columns, place, sharex=next(iter(figure.axes), None))
        axes.set(title=title, xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        marker = "o" if len(curve) <= _SPARSE else ""
        axes.plot(list(curve), list(curve.values()), color=BLUE, marker=marker, markersize=3.5)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(axis="y")
        if title in shares:
            axes.set_ylim(-0.04, 1.04)  # A fitted axis would make one changed answer a cliff.
    return figure
