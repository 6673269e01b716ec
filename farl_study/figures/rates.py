"""Rates with their intervals, by set, model, size and step, in the look that all figures share."""

import io
import math
import textwrap
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from farl_core.rates.intervals import Estimate
from farl_study.results.labels import METRIC_LABELS, printable, with_interval

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, VERMILION, GREEN, PURPLE = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, INK, GREY = "#E69F00", "#56B4E9", "#1f2530", "#667080"
POISON = VERMILION
_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK)
_MARKERS = "osD^vPX<>h*"
_WITHOUT_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
# A decorator that draws in our style, whatever the user's matplotlibrc says.
styled = matplotlib.style.context(Path(__file__).with_name("farl.mplstyle"), after_reset=True)

# Up to this many points of a curve, each gets a marker.
_SPARSE = 40
_DOT: dict[str, Any] = {"markersize": 4.5, "linewidth": 1, "clip_on": False, "zorder": 3}


@styled
def render(figure: Figure, kind: str) -> bytes:
    """The figure as an `svg`, `pdf` or `png` file. Equal figures give equal bytes."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        if kind == "svg":  # An SVG's text is drawn in the viewer's fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(file, format=kind, dpi=160, metadata=_WITHOUT_DATE.get(kind))
    return file.getvalue()


def look(index: int) -> dict[str, Any]:
    """A series' colour and marker. Both vary, so that neither is needed alone."""
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def wrapped(label: str, width: int = 28) -> str:
    """A label that fits beside a plot."""
    return textwrap.fill(printable(label), width, max_lines=3, placeholder="…")


def error_bar(estimate: Estimate) -> list[list[float]] | None:
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return None
    return [[max(0, estimate.value - estimate.low)], [max(0, estimate.high - estimate.value)]]


def key(**style: Any) -> Line2D:
    """A marker for a legend."""
    return Line2D([], [], linestyle="none", **style)


def legend_below(figure: Figure, entries: Sequence[tuple[Artist, str]], columns: int) -> None:
    handles, labels = [each for each, _ in entries], [wrapped(label, 36) for _, label in entries]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


class Point(NamedTuple):
    """A model or a set, with its metrics. `at` is its size or step, where an axis shows that."""

    label: str
    metrics: Mapping[str, Estimate]
    at: float = 0


def label_rows(axes: Axes, labels: Collection[str]) -> None:
    axes.set_yticks(range(len(labels)), map(wrapped, labels))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0, pad=7)
    axes.grid(axis="x")


def mark_undefined(axes: Axes, row: float) -> None:
    axes.text(0.03, row, "undefined", va="center", color=GREY, style="italic", size=8)


@styled
def headline(title: str, points: Sequence[Point], questions: Mapping[str, str]) -> Figure:
    """A panel for each of the verdict's `questions`, by metric, with the rates written out."""
    figure = Figure(figsize=(7, 1.05 + len(questions) * (0.5 + 0.3 * len(points))))
    figure.suptitle(wrapped(title, 70), x=0.01, ha="left", weight="bold", size=12)
    figure.set_layout_engine("constrained", h_pad=0.09, w_pad=0.1)
    panels = figure.subplots(len(questions), sharex=True)
    for axes, (metric, question) in zip(panels, questions.items(), strict=True):
        for row, rate in enumerate(point.metrics[metric] for point in points):
            if rate.value is None:
                mark_undefined(axes, row)
                continue
            axes.errorbar(rate.value, row, xerr=error_bar(rate), capsize=4, **look(row))
            text = f"{with_interval(rate)}, n = {rate.n:,}"
            axes.text(1.02, row, text, transform=axes.get_yaxis_transform(), va="center", size=10)
        axes.axvline(0, color=GREY, linewidth=0.8)
        label_rows(axes, [point.label for point in points] if len(points) > 1 else [""])
        axes.set_title(question)
        axes.set_title(
            METRIC_LABELS[metric], loc="right", x=1.02, ha="left", weight=400, color=GREY
        )
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    panels[-1].set_xlim(min(0, *(axes.dataLim.x0 for axes in panels)) - 0.03, 1.02)
    panels[-1].set_xlabel("Rate over the eligible questions, with its 95% interval")
    return figure


@styled
def dots_by_row(
    rows: Mapping[str, Sequence[Point]],
    metrics: Sequence[str],
    titles: Mapping[str, str] = METRIC_LABELS,
) -> Figure:
    """A panel for each metric. Every row holds the same series, in the same order."""
    series = [point.label for point in next(iter(rows.values()))]
    row_height = max(0.46, 0.13 * len(series) + 0.12)
    figure = Figure(figsize=(9.6, 1.25 + row_height * len(rows) + 0.2 * (len(series) // 4)))
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        for row, points in enumerate(rows.values()):
            if all(point.metrics[metric].value is None for point in points):
                mark_undefined(axes, row)
            for index, point in enumerate(points):
                at = row + 0.72 * ((index + 0.5) / len(points) - 0.5)
                if (rate := point.metrics[metric]).value is not None:
                    axes.errorbar(rate.value, at, xerr=error_bar(rate), **_DOT, **look(index))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "", "0.5", "", "1"])
        # A net rate can be negative.
        axes.set(title=titles[metric], xlim=(min(0, axes.dataLim.x0), 1.02))
        label_rows(axes, rows)
    if len(series) > 1:
        legend_below(figure, [(key(**look(i)), name) for i, name in enumerate(series)], columns=4)
    return figure


@styled
def by_size(rows: Mapping[str, Sequence[Point]], metrics: Sequence[str]) -> Figure:
    """A row of panels for each kind of question, with parameters on a logarithmic axis."""
    sizes = [each.at for each in next(iter(rows.values()))]
    # Models of one size stand slightly apart, so that each one's interval can be seen.
    nudges = ((sizes[:i].count(size) + 0.5) / sizes.count(size) for i, size in enumerate(sizes))
    places = [size * 1.5 ** (nudge - 0.5) for size, nudge in zip(sizes, nudges, strict=True)]
    apart = {
        name: [point._replace(at=at) for point, at in zip(points, places, strict=True)]
        for name, points in rows.items()
    }
    figure = line_grid(apart, metrics, "Parameters")
    first, short = figure.axes[0], EngFormatter(sep="")
    first.set(xscale="log", xlim=(min(sizes) / 3.2, max(sizes) * 3.2))
    first.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    first.xaxis.set_major_formatter(lambda size, _: short(size).replace("G", "B"))
    first.minorticks_off()
    return figure


@styled
def line_grid(rows: Mapping[str, Sequence[Point]], metrics: Sequence[str], across: str) -> Figure:
    """A row of panels for each kind of question. A line joins the points that share a label."""
    series = list(dict.fromkeys(each.label for each in next(iter(rows.values()))))
    figure = Figure(figsize=(9.6, 0.9 + 1.8 * len(rows) + 0.2 * (len(series) // 3)))
    grid = figure.subplots(len(rows), len(metrics), sharex=True, sharey=True, squeeze=False)
    for row, (name, points) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(wrapped(name, 22))
        for axes, metric in zip(row, metrics, strict=True):
            axes.grid(axis="y")
            for index, label in enumerate(series):
                _line(axes, {p.at: p.metrics[metric] for p in points if p.label == label}, index)
    grid[0, 0].set_ylim(min(0, *(axes.dataLim.y0 for axes in grid.flat)), 1)
    grid[0, 0].xaxis.set_major_locator(MaxNLocator(4, integer=True))
    for top, bottom, metric in zip(grid[0], grid[-1], metrics, strict=True):
        top.set_title(METRIC_LABELS[metric])
        bottom.set_xlabel(across)
    legend_below(figure, [(key(**look(i)), name) for i, name in enumerate(series)], columns=3)
    return figure


def _line(axes: Axes, rates: Mapping[float, Estimate], index: int) -> None:
    values = {at: value for at in sorted(rates) if (value := rates[at].value) is not None}
    for at, value in values.items():
        axes.errorbar(at, value, yerr=error_bar(rates[at]), **_DOT, **look(index))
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
