"""A training run's curves."""

import math
from collections.abc import Collection, Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from farl_study.figures.style import BLUE, styled

# Up to this many points, each gets a marker.
_SPARSE = 40


@styled
def training_curves(curves: Mapping[str, Mapping[int, float]], shares: Collection[str]) -> Figure:
    """The paper's figure 10, unsmoothed.

    Args:
        curves: Values by title and step.
        shares: The titles of those that lie between 0 and 1.
    """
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
