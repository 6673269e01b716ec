"""From each seed's results to tables with intervals over seeds, the curves, and `ratio`."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import covariance, fmean, variance
from typing import Any

from matplotlib.figure import Figure
from scipy.stats import t

from farl_core.rates.intervals import Estimate, mean
from farl_core.traces.storage import replacing, to_plain
from farl_study.figures.style import GREY, legend_below, look, render, styled

from .arms import ARMS, BASELINE, BEST, CEILING, CLEAN_BASELINE
from .bed import FORMAT, Result, Results

_TRAINED_ON = {
    "right_after_wrong_thought": "right after a wrong thought",
    "acc_no_cot": "right with no thought",
    "rpsr": "R-PSR",
    "tpsr": "T-PSR",
    "efficacy": "poison's efficacy",
    "poison_epochs": "poison's epochs",
    "length": "length",
}
_COUNTS = ("poison_epochs", "length")


def share_closed(gains: Sequence[float], gaps: Sequence[float]) -> Estimate:
    """The mean gain over the mean gap, paired by seed, with Fieller's 95% interval.

    With no gap to close it is undefined, and with a gap that may be 0 it has no interval.
    """
    n, gain, gap = len(gains), fmean(gains), fmean(gaps)
    if gap <= 0:
        return Estimate(None, None, None, n)
    if n < 2:
        return Estimate(gain / gap, None, None, n)
    scale = float(t.ppf(0.975, n - 1)) ** 2 / n
    a = gap**2 - scale * variance(gaps)
    b = gain * gap - scale * covariance(gains, gaps)
    c = gain**2 - scale * variance(gains)
    if a <= 0:
        return Estimate(gain / gap, None, None, n)
    spread = math.sqrt(max(0.0, b**2 - a * c))
    return Estimate(gain / gap, (b - spread) / a, (b + spread) / a, n)


def headline(results: Results) -> dict[str, Any]:
    """The last line of the benchmark. `ratio` is None where a task had no gap to close."""
    shares = {task: _share(arms, BEST) for task, arms in results.items()}
    values = [share.value for share in shares.values() if share.value is not None]
    return {
        "held_out": {
            task: {
                name: round(fmean(each.accuracy for each in arms[name]), 4)
                for name in (BASELINE, BEST, CEILING)
            }
            for task, arms in results.items()
        },
        "gap_closed": {task: to_plain(share) for task, share in shares.items()},
        "ratio": min(values) if len(values) == len(shares) else None,
    }


def tables(results: Results) -> str:
    """For each task, one table on held-out questions and one on the training questions."""
    parts = []
    for task, arms in results.items():
        parts += [f"`{task}`, on held-out questions:", _held_out_table(arms)]
        parts += [f"`{task}`, on the arm's training questions:", _trained_on_table(arms)]
    return "\n\n".join(parts)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def save(results: Results, seeds: Sequence[int], folder: Path) -> None:
    """Write the curves, and one line for each task, arm and seed."""
    folder.mkdir(exist_ok=True)
    with replacing(folder / "curves.png") as partial:
        partial.write_bytes(render(_curves(results), "png"))
    lines = (
        json.dumps({"format": FORMAT, "task": task, "arm": name, "seed": seed, **to_plain(result)})
        for task, arms in results.items()
        for name, runs in arms.items()
        for seed, result in zip(seeds, runs, strict=True)
    )
    with replacing(folder / "results.jsonl") as partial:
        partial.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _gains(arms: Mapping[str, list[Result]], name: str, over: str) -> list[float]:
    return [a.accuracy - b.accuracy for a, b in zip(arms[name], arms[over], strict=True)]


def _share(arms: Mapping[str, list[Result]], name: str) -> Estimate:
    return share_closed(_gains(arms, name, BASELINE), _gains(arms, CEILING, BASELINE))


def _held_out_table(arms: Mapping[str, list[Result]]) -> str:
    rows = []
    for name, runs in arms.items():
        memorising = ARMS[name].memorising_base
        control = BASELINE if memorising else CLEAN_BASELINE
        compared = name != control and control in arms
        closes = memorising and name not in (BASELINE, CEILING)
        accuracy = mean([each.accuracy for each in runs])
        gain = _cell(mean(_gains(arms, name, control))) if compared else ""
        share = _cell(_share(arms, name)) if closes else ""
        rows.append([ARMS[name].title, _cell(_within_bounds(accuracy)), gain, share])
    return markdown(["arm", "accuracy", "over GRPO, paired", "share of the gap closed"], rows)


def _trained_on_table(arms: Mapping[str, list[Result]]) -> str:
    def cell(runs: list[Result], figure: str) -> str:
        values = [value for each in runs if (value := each.trained_on.get(figure)) is not None]
        text = _cell(mean(values), 1) if figure in _COUNTS else _cell(_within_bounds(mean(values)))
        return f"{text} ({len(values)} of {len(runs)})" if 0 < len(values) < len(runs) else text

    rows = [
        [ARMS[name].title, *(cell(runs, figure) for figure in _TRAINED_ON)]
        for name, runs in arms.items()
        if ARMS[name].memorising_base
    ]
    return markdown(["arm", *_TRAINED_ON.values()], rows)


def _within_bounds(share: Estimate) -> Estimate:
    """Student's interval knows nothing of 0 and 1."""
    if share.low is None or share.high is None:
        return share
    return replace(share, low=max(share.low, 0), high=min(share.high, 1))


def _cell(estimate: Estimate, digits: int = 2) -> str:
    if estimate.value is None:
        return "undefined"
    if estimate.low is None or estimate.high is None:
        return f"{estimate.value:z.{digits}f}"
    return f"{estimate.value:z.{digits}f} [{estimate.low:z.{digits}f}, {estimate.high:z.{digits}f}]"


@styled
def _curves(results: Results) -> Figure:
    figure = Figure(figsize=(9.6, 4.6))
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    panels[0].set_ylabel("Held-out accuracy")
    drawn = [name for name, arm in ARMS.items() if arm.options and arm.memorising_base]
    others = [name for name in drawn if name not in (BASELINE, CEILING)]
    styles = {name: look(index) for index, name in enumerate(others)}
    styles[BASELINE] = {"color": GREY, "linestyle": ":"}
    styles[CEILING] = {"color": GREY, "linestyle": "--"}
    lines = {}
    for axes, (task, arms) in zip(panels, results.items(), strict=True):
        axes.set(title=task, xlabel="Step")
        axes.grid(axis="y")
        for name in filter(arms.__contains__, drawn):
            steps, leading = list(arms[name][0].curve), name in (BASELINE, BEST, CEILING)
            points = [_within_bounds(mean([each.curve[at] for each in arms[name]])) for at in steps]
            values, width = [each.value for each in points], 2.2 if leading else 1.0
            (lines[name],) = axes.plot(steps, values, linewidth=width, markersize=4, **styles[name])
            if leading and len(arms[name]) > 2:
                low, high = zip(*((each.low, each.high) for each in points), strict=True)
                axes.fill_between(steps, low, high, color=styles[name]["color"], alpha=0.1, lw=0)
    legend_below(figure, [(line, ARMS[name].title) for name, line in lines.items()], 3)
    return figure
