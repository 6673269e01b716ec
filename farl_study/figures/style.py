"""The look that all figures share, and their export."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from farl_core.rates.intervals import Estimate
from farl_study.results.labels import printable

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, VERMILION, GREEN, PURPLE = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, INK, GREY = "#E69F00", "#56B4E9", "#1f2530", "#667080"
POISON = VERMILION
_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK)
_MARKERS = "osD^vPX<>h*"
_WITHOUT_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
# A decorator that draws in our style, whatever the user's matplotlibrc says.
styled = matplotlib.style.context(Path(__file__).with_name("farl.mplstyle"), after_reset=True)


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
