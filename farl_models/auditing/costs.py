"""What each stage of an audit took, so that a pilot tells what the whole set will."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum

from farl_core.protocol.engine import Meter
from farl_core.question_sets import QuestionSet
from farl_core.runs.folder import RunFolder
from farl_core.traces.log import AppendLog

COSTS_FILE = "costs.jsonl"


class Stage(StrEnum):
    ORIGINAL = "original model"
    POISON = "poison training"
    POISONED = "poisoned model"


@dataclass(frozen=True)
class Cost:
    """One stretch of work on one set. Tokens that are trained on count as read."""

    stage: Stage
    seconds: float
    read: int
    written: int


@contextmanager
def costing(run: RunFolder, label: str, stage: Stage, meter: Meter) -> Iterator[None]:
    """Record the block's cost, even if it is interrupted."""
    start, read, written = time.monotonic(), meter.read, meter.written
    try:
        yield
    finally:
        seconds = time.monotonic() - start
        add_cost(run, label, Cost(stage, seconds, meter.read - read, meter.written - written))


def add_cost(run: RunFolder, label: str, cost: Cost) -> None:
    with AppendLog(run.set_folder(label) / COSTS_FILE, Cost, writable=True) as log:
        log.add(cost)


def read_costs(run: RunFolder, label: str) -> list[Cost]:
    if not (file := run.set_folder(label) / COSTS_FILE).exists():
        return []
    with AppendLog(file, Cost) as log:
        return [cost for _, cost in log.records()]


def describe_costs(run: RunFolder, sets: Mapping[str, QuestionSet]) -> str:
    """Each stage's time and tokens, and what each whole set would take at that pace."""
    lines = []
    for label, whole in sets.items():
        by_stage: defaultdict[Stage, list[Cost]] = defaultdict(list)
        for cost in read_costs(run, label):
            by_stage[cost.stage].append(cost)
        seconds = {stage: sum(each.seconds for each in by_stage[stage]) for stage in by_stage}
        lines += [
            f"{label}, {stage}: {_clock(seconds[stage])}, {sum(each.read for each in costs):,} "
            f"tokens read and {sum(each.written for each in costs):,} written."
            for stage, costs in by_stage.items()
        ]
        asked, size = len(run.questions(label)), len(whole.questions)
        if len(seconds) == (len(Stage) if run.settings.poison else 1) and 0 < asked < size:
            lines.append(
                f"At the pace of these {asked:,} questions, all {size:,} of {label} would take "
                f"{_clock(sum(seconds.values()) * size / asked)}. Fuller batches run faster, and "
                "work that was killed is not counted."
            )
    return "\n".join(lines)


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
