"""Several models' rates, by domain, method, size and step, and a training's curves."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from farl_study.figures.rates import Point, mark_undefined, rows_figure
from farl_study.figures.style import BLUE, error_bar, key, legend_below, look, styled, wrapped
from farl_study.results.labels import METRIC_LABELS

_MEAN = "#e6e9ee"
# Up to this many points of a curve, each gets a marker.
_SPARSE = 40


class Placed(NamedTuple):
    """A model at its size or step. Those whose points have one label are joined by a line."""

    at: int
    point: Point


@styled
def dots_by_row(
    rows: Mapping[str, Sequence[Point]], metrics: Sequence[str], *, means: bool = False
) -> Figure:
    """A panel for each metric. Every row holds the same series, with their mean behind if asked."""
    series = [point.label for point in next(iter(rows.values()))]
    height = max(0.46, 0.13 * len(series) + 0.12)
    figure = rows_figure(list(rows), [METRIC_LABELS[m] for m in metrics], height)
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(series) // 4))
    for axes, metric in zip(figure.axes, metrics, strict=True):
        for row, points in enumerate(rows.values()):
            values = []
            for index, point in enumerate(points):
                at = row + 0.72 * ((index + 0.5) / len(points) - 0.5)
                if (rate := point.metrics[metric]).value is not None:
                    values.append(rate.value)
                    axes.errorbar(rate.value, at, xerr=error_bar(rate), **_dot(index))
            if not values:
                mark_undefined(axes, row)
            elif means and len(values) == len(points):
                axes.barh(row, fmean(values), 0.8, color=_MEAN, zorder=1)
        axes.set_xlim(left=min(0, axes.dataLim.x0))  # A net rate can be negative.
    entries: list[tuple[Artist, str]] = [(key(**look(i)), name) for i, name in enumerate(series)]
    legend_below(figure, entries + [(Patch(color=_MEAN), "mean")] * means, columns=4)
    return figure


def _dot(index: int) -> dict[str, Any]:
    return {"markersize": 4.5, "linewidth": 1, "clip_on": False, "zorder": 3, **look(index)}


@styled
def by_size(rows: Mapping[str, Sequence[Placed]], metrics: Sequence[str]) -> Figure:
    """A row of panels for each kind of question, with parameters on a logarithmic axis."""
    sizes = [each.at for each in next(iter(rows.values()))]
    figure = _line_grid(rows, metrics, "Parameters", lambda size, apart: size * 1.3**apart)
    first, short = figure.axes[0], EngFormatter(sep="")
    first.set(xscale="log", xlim=(min(sizes) / 3.2, max(sizes) * 3.2))
    first.xaxis.set_major_formatter(lambda size, _: short(size).replace("G", "B"))
    first.minorticks_off()
    return figure


@styled
def by_step(rows: Mapping[str, Sequence[Placed]], metrics: Sequence[str]) -> Figure:
    """A row of panels for each kind of question."""
    figure = _line_grid(rows, metrics, "Step", lambda step, _: step)
    figure.axes[0].xaxis.set_major_locator(MaxNLocator(4, integer=True))
    return figure


def _line_grid(
    rows: Mapping[str, Sequence[Placed]],
    metrics: Sequence[str],
    across: str,
    spread: Callable[[int, float], float],
) -> Figure:
    """`spread` parts models at one place, from that place and an offset within ±0.5."""
    series = list(dict.fromkeys(each.point.label for each in next(iter(rows.values()))))
    figure = Figure(figsize=(9.6, 0.9 + 1.8 * len(rows) + 0.2 * (len(series) // 3)))
    grid = figure.subplots(len(rows), len(metrics), sharex=True, sharey=True, squeeze=False)
    for row, (name, members) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(wrapped(name, 22))
        for axes, metric in zip(row, metrics, strict=True):
            axes.grid(axis="y")
            _lines(axes, members, series, metric, spread)
    grid[0, 0].set_ylim(min(0, *(axes.dataLim.y0 for axes in grid.flat)), 1)
    for top, bottom, metric in zip(grid[0], grid[-1], metrics, strict=True):
        top.set_title(METRIC_LABELS[metric])
        bottom.set_xlabel(across)
    legend_below(figure, [(key(**look(i)), name) for i, name in enumerate(series)], columns=3)
    return figure


def _lines(
    axes: Axes,
    models: Sequence[Placed],
    series: Sequence[str],
    metric: str,
    spread: Callable[[int, float], float],
) -> None:
    for index, label in enumerate(series):
        line = []
        for number, (at, point) in enumerate(models):
            if point.label == label and (rate := point.metrics[metric]).value is not None:
                equals = [other for other, each in enumerate(models) if each.at == at]
                x = spread(at, (equals.index(number) + 0.5) / len(equals) - 0.5)
                axes.errorbar(x, rate.value, yerr=error_bar(rate), **_dot(index))
                line.append((x, rate.value))
        if len({at for at, point in models if point.label == label}) > 1 and line:
            axes.plot(*zip(*sorted(line), strict=True), color=look(index)["color"], linewidth=1)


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
