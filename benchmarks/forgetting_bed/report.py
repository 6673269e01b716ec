"""From each seed's results to tables with intervals over seeds, the curves, and the ratios."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import covariance, fmean, variance
from typing import Any, TypeAlias

from matplotlib.figure import Figure
from scipy.stats import t

from farl_core.rates.intervals import Estimate, mean
from farl_core.traces.storage import replacing, to_plain
from farl_study.figures.rates import GREY, legend_below, look, render, styled

from .arms import ARMS, BASELINE, BEST, CEILING, COSTED
from .bases import MEMORIES, Stage
from .bed import FORMAT, Result, Results

Arms: TypeAlias = Mapping[str, list[Result]]

_TITLES = {
    Stage.LAST_LETTER: "Memory acts at the last letter",
    Stage.BENT_THOUGHT: "Memory bends the thought",
    Stage.NO_MEMORY: "Nothing was memorised",
}
_RATIOS = {Stage.LAST_LETTER: "ratio", Stage.BENT_THOUGHT: "ratio_bent_thought"}
_TRAINED_ON = {
    "right_after_wrong_conclusion": "Right after a wrong conclusion",
    "acc_no_cot": "Right with no thought",
}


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
    """The last line of the benchmark. A ratio is None where a task had no gap to close."""
    figures: dict[str, Any] = {
        "held_out": {
            f"{task}/{memory}": {
                name: round(fmean(each.accuracy for each in runs), 4)
                for name, runs in arms.items()
                if name in (BASELINE, BEST, CEILING)
            }
            for memory, tasks in results.items()
            for task, arms in tasks.items()
        },
        "rpsr_over_grpo": {
            memory: to_plain(_rpsr_over_grpo(tasks, BEST)) for memory, tasks in results.items()
        },
    }
    for memory, ratio in _RATIOS.items():
        shares = [_share(arms, BEST).value for arms in results[memory].values()]
        defined = [share for share in shares if share is not None]
        figures[ratio] = min(defined) if len(defined) == len(shares) else None
    return figures


def tables(results: Results) -> str:
    """One for each kind of base model."""
    return "\n\n".join(
        f"{_TITLES[memory]}:\n\n{_table(tasks, memory in MEMORIES)}"
        for memory, tasks in results.items()
    )


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def save(results: Results, seeds: Sequence[int], folder: Path) -> None:
    """Write the curves, and one line for each base model and arm."""
    folder.mkdir(exist_ok=True)
    with replacing(folder / "curves.png") as partial:
        partial.write_bytes(render(_curves(results), "png"))
    lines = (
        {"format": FORMAT, "memory": memory, "task": task, "arm": name, "seed": seed}
        | to_plain(result)
        for memory, tasks in results.items()
        for task, arms in tasks.items()
        for name, runs in arms.items()
        for seed, result in zip(seeds, runs, strict=True)
    )
    with replacing(folder / "results.jsonl") as partial:
        partial.write_text("".join(f"{json.dumps(line)}\n" for line in lines), encoding="utf-8")


def _gains(arms: Arms, name: str) -> list[float]:
    return [a.accuracy - b.accuracy for a, b in zip(arms[name], arms[BASELINE], strict=True)]


def _share(arms: Arms, name: str) -> Estimate:
    return share_closed(_gains(arms, name), _gains(arms, CEILING))


def _rpsr_over_grpo(tasks: Mapping[str, Arms], name: str) -> Estimate:
    """Paired by base model, of both tasks. A wrecked model has no R-PSR, and is left out."""
    pairs = (
        (a.held_out.get("rpsr"), b.held_out.get("rpsr"))
        for arms in tasks.values()
        for a, b in zip(arms[name], arms[BASELINE], strict=True)
    )
    return mean([a - b for a, b in pairs if a is not None and b is not None])


def _table(tasks: Mapping[str, Arms], memorised: bool) -> str:
    def row(name: str) -> dict[str, str]:
        cells = {"Arm": ARMS[name].title}
        compared = name != BASELINE
        for task, arms in tasks.items():
            cells[f"Accuracy, `{task}`"] = f"{fmean(each.accuracy for each in arms[name]):.2f}"
            if memorised:
                closes = compared and name != CEILING
                cells[f"Gap closed, `{task}`"] = _cell(_share(arms, name)) if closes else ""
            else:
                cells[f"Over GRPO, `{task}`"] = _cell(mean(_gains(arms, name))) if compared else ""
        runs = [each for arms in tasks.values() for each in arms[name]]
        cells["R-PSR"] = _mean_of(each.held_out.get("rpsr") for each in runs)
        cells["R-PSR over GRPO"] = _cell(_rpsr_over_grpo(tasks, name)) if compared else ""
        for figure, title in _TRAINED_ON.items() if memorised else ():
            cells[title] = _mean_of(each.trained_on.get(figure) for each in runs)
        return cells

    rows = [row(name) for name in next(iter(tasks.values()))]
    return markdown(list(rows[0]), (list(cells.values()) for cells in rows))


def _mean_of(figures: Iterable[float | None]) -> str:
    defined = [figure for figure in figures if figure is not None]
    return f"{fmean(defined):.2f}" if defined else "undefined"


def _cell(estimate: Estimate) -> str:
    if estimate.value is None:
        return "undefined"
    if estimate.low is None or estimate.high is None:
        return f"{estimate.value:z.2f}"
    return f"{estimate.value:z.2f} [{estimate.low:z.2f}, {estimate.high:z.2f}]"


@styled
def _curves(results: Results) -> Figure:
    """Only the arms whose cost is measured too, or the lines could not be told apart."""
    figure, tasks = Figure(figsize=(9.6, 7.2)), results[MEMORIES[0]]
    panels = figure.subplots(len(MEMORIES), len(tasks), sharex=True, sharey=True, squeeze=False)
    others = [name for name in COSTED if ARMS[name].trainer and name != BASELINE]
    styles = {name: look(index) for index, name in enumerate(others)}
    styles[BASELINE] = {"color": GREY, "linestyle": ":"}
    styles[CEILING] = {"color": GREY, "linestyle": "--"}
    lines = {}
    for axes, (memory, task) in zip(panels.flat, product(MEMORIES, tasks), strict=True):
        axes.set(title=f"{_TITLES[memory]}: {task}", xlabel="Step", ylabel="Held-out accuracy")
        axes.label_outer()
        axes.grid(axis="y")
        for name, runs in results[memory][task].items():
            if name in styles:
                points = {at: fmean(each.curve[at] for each in runs) for at in runs[0].curve}
                width = 2.2 if name in (BASELINE, BEST, CEILING) else 1.0
                (lines[name],) = axes.plot(
                    points.keys(), points.values(), linewidth=width, markersize=4, **styles[name]
                )
    legend_below(figure, [(line, ARMS[name].title) for name, line in lines.items()], 3)
    return figure
