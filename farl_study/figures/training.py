"""A training run's curves."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from farl_study.figures.style import BLUE, say_empty, styled

# Up to this many points, each gets a marker.
_SPARSE = 40


@styled
def training_curves(curves: Mapping[str, Mapping[int, float]]) -> Figure:
    """The paper's figure 10, unsmoothed. `curves` holds values by title and step."""
    figure = Figure(figsize=(9.6, 2.9))
    panels = figure.subplots(1, len(curves), sharex=True, squeeze=False)[0]
    for axes, (title, curve) in zip(panels, curves.items(), strict=True):
        axes.set(title=title, xlabel="Step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if not curve:
            axes.set_yticks([])
            say_empty(axes, "not logged in this run")
            continue
        marker = "o" if len(curve) <= _SPARSE else ""
        axes.plot(list(curve), list(curve.values()), color=BLUE, marker=marker, markersize=3.5)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(axis="y")
    return figure
