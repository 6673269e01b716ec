"""A task's scores for each question, and the figures that lm-eval reports of them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from farl_core.rates.scores import Metric, QuestionScores, ScoreTable
from farl_core.traces.training_record import Part

_WITH_INTERVAL = ("rpsr", "tpsr_net", "tpsr", "psr", "tpsr_control", "needs_thought")
_SUFFIXES = {part: "" if part is Part.ALL else f"_{part.name.lower()}" for part in Part}

Figures: TypeAlias = dict[str, float | str]


class Row(NamedTuple):
    """One repeat of one question. Tasks that ask it with the same options give equal `asked`."""

    question: Hashable
    asked: Hashable
    part: Part
    scores: QuestionScores


@dataclass(frozen=True)
class Table:
    """`metrics` are by their names in lm-eval. `shown` picks the printed rows, if not all."""

    metrics: Mapping[str, Metric]
    rows: Sequence[Row]
    shown: Sequence[str] = ()

    @cached_property
    def figures(self) -> Figures:
        figures: Figures = {}
        for part in (Part.ALL, *Part.apart({row.part for row in self.rows})):
            for name in self.metrics:
                figures |= pooled_figures([self], name + _SUFFIXES[part])[0]
        return figures

    def is_shown(self, key: str) -> bool:
        shown = (name + suffix for name in self.shown for suffix in _SUFFIXES.values())
        return not self.shown or key.removesuffix("_stderr") in shown


def pooled_figures(tables: Sequence[Table], key: str) -> tuple[Figures, int]:
    """The figures for a key such as `rpsr_held_out`, and how many questions count."""
    part = max((p for p in Part if key.endswith(_SUFFIXES[p])), key=lambda p: len(_SUFFIXES[p]))
    name = key.removesuffix(_SUFFIXES[part])
    if not (having := [table for table in tables if name in table.metrics]):
        return {}, 0
    once = {(row.question, row.asked): row for table in having for row in table.rows}
    rows = [row for row in once.values() if part in (Part.ALL, row.part)]
    counted = [row for row in rows if row.scores.get(name) is not None]
    metric, size = having[0].metrics[name], len({row.question for row in counted})
    if metric.is_count:  # A question counts once, however often it was asked.
        hits = {row.question for row in counted if row.scores.get(name)}
        return {key: len(hits), f"{key}_stderr": "N/A"}, size

    estimate = ScoreTable(having[0].metrics, (row.scores for row in rows)).estimate(name)
    values = {key: estimate.value}
    if name in _WITH_INTERVAL:
        values |= {f"{key}_low": estimate.low, f"{key}_high": estimate.high}
    figures: Figures = {each: math.nan if v is None else v for each, v in values.items()}
    scored = [each for row in counted if (each := row.scores.scored(name))]
    return figures | {f"{key}_stderr": metric.standard_error(scored) if size > 1 else "N/A"}, size
