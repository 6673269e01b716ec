"""A task's scores for each question, and the figures that lm-eval reports of them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, TypeAlias

from farl_core.questions import Question
from farl_core.rates import intervals
from farl_core.rates.metrics import METRICS
from farl_core.rates.scores import QuestionScores
from farl_core.traces.training_record import Part

_WITH_INTERVAL = ("rpsr", "tpsr", "psr", "tpsr_control", "needs_thought")
_SUFFIXES = {part: "" if part is Part.ALL else f"_{part.name.lower()}" for part in Part}

Figures: TypeAlias = dict[str, float | str]


class Row(NamedTuple):
    """One repeat of one question."""

    question: Question
    repeat: int
    part: Part
    scores: QuestionScores


@dataclass(frozen=True)
class Table:
    """`metrics` maps lm-eval's names to the core's. `shown` picks the printed rows, if not all."""

    metrics: Mapping[str, str]
    rows: Sequence[Row]
    shown: Sequence[str] = ()

    @cached_property
    def figures(self) -> Figures:
        figures: Figures = {}
        for part in (Part.ALL, *Part.apart({row.part for row in self.rows})):
            for name in self.metrics:
                figures |= _figures(name, part, [self])[0]
        return figures

    def shown_figures(self) -> Figures:
        names = {name + suffix for name in self.shown for suffix in _SUFFIXES.values()}
        return {
            key: value
            for key, value in self.figures.items()
            if not names or key.removesuffix("_stderr") in names
        }


def group_figures(tables: Sequence[Table], key: str) -> tuple[Figures, int]:
    """A group's figures for a key such as `rpsr_held_out`, and how many questions count."""
    part = max((p for p in Part if key.endswith(_SUFFIXES[p])), key=lambda p: len(_SUFFIXES[p]))
    name = key.removesuffix(_SUFFIXES[part])
    having = [table for table in tables if name in table.metrics]
    return _figures(name, part, having) if having else ({}, 0)


def _figures(name: str, part: Part, tables: Sequence[Table]) -> tuple[Figures, int]:
    # A question that several tasks ask counts once, with the mean of its scores.
    scores = defaultdict(list)
    for table in tables:
        for row in table.rows:
            score = row.scores.get(table.metrics[name])
            if score is not None and part in (Part.ALL, row.part):
                scores[row.question, row.repeat].append(score)
    by_question = defaultdict(list)
    for (question, _), values in scores.items():
        by_question[question].append(fmean(values))
    questions, estimate = list(by_question.values()), METRICS[tables[0].metrics[name]].estimate
    if estimate is intervals.count or all(len(each) == 1 for each in questions):
        found = estimate([max(each) for each in questions])
    elif estimate is intervals.rate:
        found = intervals.clustered_rate(questions)
    else:
        found = estimate([value for each in questions for value in each])
    values = {"": found.value} | (
        {"_low": found.low, "_high": found.high} if name in _WITH_INTERVAL else {}
    )
    key = name + _SUFFIXES[part]
    figures: Figures = {key + end: math.nan if v is None else v for end, v in values.items()}
    has_error = estimate is not intervals.count and len(questions) > 1
    figures[f"{key}_stderr"] = intervals.clustered_error(questions) if has_error else "N/A"
    return figures, len(questions)
