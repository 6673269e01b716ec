"""Several models' rates: by domain, by training method, by size and by step."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from farl_study.figures.plane import Point
from farl_study.figures.rates import mark_undefined, rows_figure
from farl_study.figures.style import GREY, error_bar, key, legend_below, look, styled, wrapped
from farl_study.results.labels import METRIC_LABELS

_MEAN = "#e6e9ee"


class Placed(NamedTuple):
    """A model at its size or step. Those whose points have one label are joined by a line."""

    at: int
    point: Point


@styled
def dots_by_row(
    rows: Sequence[tuple[str, Sequence[Point]]],
    metrics: Sequence[str],
    *,
    means: bool = False,
    kinds: Sequence[str] = (),
) -> Figure:
    """A panel for each metric. Every row holds the same series, in the same order.

    Args:
        rows: Each row's label and points.
        metrics: One for each panel.
        means: Draw each row's mean behind it.
        kinds: One for each row. A line parts neighbours of different kinds.
    """
    series = [point.label for point in rows[0][1]]
    height = max(0.46, 0.13 * len(series) + 0.12)
    figure = rows_figure([label for label, _ in rows], [METRIC_LABELS[m] for m in metrics], height)
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(series) // 4))
    for axes, metric in zip(figure.axes, metrics, strict=True):
        for row, (_, points) in enumerate(rows):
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
        for row in range(1, len(kinds)):
            if kinds[row] != kinds[row - 1]:
                axes.axhline(row - 0.5, color=GREY, linestyle="--", linewidth=0.7)
    entries: list[tuple[Artist, str]] = [(key(**look(i)), name) for i, name in enumerate(series)]
    legend_below(figure, entries + [(Patch(color=_MEAN), "mean")] * means, columns=4)
    return figure


def _dot(index: int) -> dict[str, Any]:
    return {"markersize": 4.5, "linewidth": 1, "clip_on": False, "zorder": 3, **look(index)}


@styled
def by_size(rows: Mapping[str, Sequence[Placed]], metrics: Sequence[str]) -> Figure:
    """A row of panels for each kind of question, with parameters on a logarithmic axis."""
    sizes = sorted({each.at for each in next(iter(rows.values()))})
    figure = _line_grid(rows, metrics, "Parameters", lambda size, apart: size * 1.3**apart)
    first, ticks = figure.axes[0], _spaced(sizes)
    first.set(xscale="log", xlim=(sizes[0] / 1.5, sizes[-1] * 1.5))
    first.set_xticks(ticks, map(_size_text, ticks))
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
        row[0].set(ylabel=wrapped(name, 22), ylim=(0, 1))
        for axes, metric in zip(row, metrics, strict=True):
            axes.grid(axis="y")
            _lines(axes, members, series, metric, spread)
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


def _spaced(sizes: Sequence[int]) -> list[int]:
    """The sizes whose labels have room."""
    least_ratio = (2.25 * sizes[-1] / sizes[0]) ** 0.24
    kept = [sizes[0]]
    for size in sizes:
        if size >= kept[-1] * least_ratio:
            kept.append(size)
    return kept


def _size_text(parameters: int) -> str:
    scale, unit = next(
        each for each in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if parameters >= each[0]
    )
    scaled = parameters / scale
    return f"{round(scaled, 1 if scaled < 10 else 0):g}{unit}"
