"""The rates by step, where the runs are audits of a training's checkpoints."""

from collections.abc import Sequence
from operator import itemgetter

from farl_study.compare.checkpoints import checkpoint_step, location, step_of, training_folder
from farl_study.compare.comparison import Comparison
from farl_study.compare.runs import ComparedRun
from farl_study.figures import Point
from farl_study.figures.across_models import Placed, by_step
from farl_study.report.page import Block, Chart, Folded, Section
from farl_study.report.tables import Cell, Number, Table
from farl_study.results.labels import METRIC_LABELS

_METRICS = ("acc", "acc_no_cot", "needs_thought", "rpsr", "tpsr")


def trainings_of(runs: Sequence[ComparedRun]) -> dict[str, list[tuple[int, ComparedRun]]]:
    """Each training's runs with their steps, in order. It takes two steps to make a line."""
    folders = [run.folder for run in runs]
    checkpoints = {training_folder(run): run for run in folders if checkpoint_step(location(run))}
    names_suffice = len({path.name for path in checkpoints}) == len(checkpoints)
    lines = {}
    for path, checkpoint in checkpoints.items():
        placed = ((step_of(run.folder, checkpoint), run) for run in runs)
        line = [(step, run) for step, run in placed if step is not None]
        if len({step for step, _ in line}) > 1:
            lines[path.name if names_suffice else str(path)] = sorted(line, key=itemgetter(0))
    return lines


def steps_section(comparison: Comparison) -> Section | None:
    trainings = trainings_of(comparison.runs)
    if not trainings:
        return None
    panels: dict[str, list[Placed]] = {}
    rows: list[list[Cell]] = []
    for scope in comparison.scopes:
        for name, line in trainings.items():
            for step, run in line:
                group = comparison.group(run, scope)
                panels.setdefault(scope.name, []).append(Placed(step, Point(name, group.metrics)))
                rates = (Number.of(group, metric) for metric in _METRICS)
                rows.append([scope.cell, name, run.name, step, *rates])
    caption = (
        "A line joins the checkpoints of one training, and bars are 95% intervals. All but the two "
        "accuracies are over the questions that are eligible at that step, which change as the "
        "model learns."
    )
    columns = ["Questions", "Training", "Run", "Step", *(METRIC_LABELS[m] for m in _METRICS)]
    table = Table("rates_by_step", "The rates by step", columns, rows, keys=3)
    blocks: list[Block] = [
        Chart("rates_by_step", table.title, by_step(panels, _METRICS), caption),
        Folded("The numbers", table),
    ]
    drawn = {run for line in trainings.values() for _, run in line}
    if absent := [run.name for run in comparison.runs if run not in drawn]:
        blocks.append(f"Not drawn, for want of a step in these trainings: {', '.join(absent)}.")
    return Section("Steps", "As the training goes on", blocks)
