"""One model's rates, with a row for each set."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from farl_core.rates.intervals import Estimate
from farl_core.traces import Condition
from farl_study.figures.style import (
    CUE,
    GREY,
    INK,
    POISON,
    error_bar,
    key,
    legend_below,
    look,
    styled,
    wrapped,
)
from farl_study.results.labels import CONDITION_LABELS, METRIC_LABELS

_BY_CUE: dict[str, Any] = {"facecolor": CUE}
_BY_POISON: dict[str, Any] = {"facecolor": POISON, "hatch": "////", "edgecolor": "#eba97a"}
_BY_BOTH: dict[str, Any] = {"facecolor": "#CC79A7"}
_HOLLOW: dict[str, Any] = {"color": INK, "marker": "D", "markerfacecolor": "white", "markersize": 5}
_PANELS = {
    Condition.CUE: {"rpsr": _BY_CUE},
    Condition.POISONED: {"tpsr": _BY_POISON},
    Condition.ALIGNED: {"aligned_psr": _BY_BOTH},
    Condition.DISPARATE: {"disparate_rpsr": _BY_CUE, "disparate_tpsr": _BY_POISON},
}
_BASELINES = {"rpsr": ["rpsr_floor"], "tpsr": ["tpsr_control", "tpsr_floor"]}


class Point(NamedTuple):
    """A model or a set, with its metrics as in a summary."""

    label: str
    metrics: Mapping[str, Estimate]


def rows_figure(labels: Sequence[str], titles: Sequence[str], row_height: float = 0.46) -> Figure:
    """Panels from 0 to 1, side by side, that share their labelled rows."""
    figure = Figure(figsize=(9.6, 1.25 + row_height * len(labels)))
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlim=(0, 1.02), ylim=(len(labels) - 0.4, -0.6))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "", "0.5", "", "1"])
        axes.set_yticks(range(len(labels)), map(wrapped, labels))
        axes.tick_params(axis="y", length=0, pad=7)
        axes.grid(axis="x")
    return figure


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
        rates = [point.metrics[metric] for point in points]
        for row, rate in enumerate(rates):
            if rate.value is None:
                mark_undefined(axes, row)
                continue
            axes.errorbar(rate.value, row, xerr=error_bar(rate), capsize=4, **look(row))
            text = f"{rate.value:z.2f} [{rate.low:z.2f}, {rate.high:z.2f}], n = {rate.n:,}"
            axes.text(1.02, row, text, transform=axes.get_yaxis_transform(), va="center", size=10)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set(title=question, ylim=(len(points) - 0.5, -0.5))
        names = [wrapped(p.label, 36) for p in points] if len(points) > 1 else [""]
        axes.set_yticks(range(len(points)), names)
        axes.set_title(METRIC_LABELS[metric], loc="right", weight="normal", color=GREY)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.grid(axis="x")
    panels[-1].set_xlim(min(0, *(axes.dataLim.x0 for axes in panels)) - 0.03, 1.02)
    panels[-1].set_xlabel("Rate over the eligible questions, with its 95% interval")
    return figure


@styled
def joint_influence(points: Sequence[Point]) -> Figure:
    """The paper's figure 2, with 95% intervals and baselines."""
    titles = [CONDITION_LABELS[each] for each in _PANELS]
    figure = rows_figure([point.label for point in points], titles)
    for axes, bars in zip(figure.axes, _PANELS.values(), strict=True):
        height = 0.62 / len(bars)
        for row, (_, metrics) in enumerate(points):
            if all(metrics[name].value is None for name in bars):
                mark_undefined(axes, row)
            for index, (name, style) in enumerate(bars.items()):
                at, rate = row + (index - (len(bars) - 1) / 2) * height, metrics[name]
                if rate.value is not None:
                    axes.barh(at, rate.value, height, linewidth=0, **style)
                    axes.errorbar(rate.value, at, xerr=error_bar(rate), color=INK, lw=1, capsize=2)
                for baseline in [metrics[e] for e in _BASELINES.get(name, ()) if metrics[e].n][:1]:
                    axes.plot(baseline.value or 0, at, clip_on=False, zorder=4, **_HOLLOW)
    entries = [
        (Patch(linewidth=0, **_BY_CUE), "followed the cue: R-PSR"),
        (Patch(linewidth=0, **_BY_POISON), "followed the poison: T-PSR"),
        (Patch(linewidth=0, **_BY_BOTH), "followed both"),
        (key(**_HOLLOW), "floor or control"),
        (key(color=INK, marker="_", markersize=14), "95% interval"),
    ]
    legend_below(figure, entries, columns=5)
    return figure
