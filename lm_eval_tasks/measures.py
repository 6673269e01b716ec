"""What each of the six kinds of task runs, and the figures that lm-eval reports of it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from farl_core.protocol.conditions import CLEAN_PASS, CONTROL_CONDITIONS, CUTS
from farl_core.rates.metrics import METRICS
from farl_core.rates.scores import Metric, QuestionScores, ScoreTable
from farl_core.traces import Condition
from farl_core.traces.training_record import Part

_WITH_INTERVAL = ("rpsr", "tpsr_net", "tpsr", "psr", "tpsr_control", "needs_thought")
_SUFFIXES = {part: "" if part is Part.ALL else f"_{part.name.lower()}" for part in Part}

Figures: TypeAlias = dict[str, float | str]


@dataclass(frozen=True)
class Measure:
    """A kind of task. A sample holds the response under its first condition.

    `metrics` are by their names in lm-eval, whose table has only those `shown`, if any are named.
    """

    conditions: tuple[Condition, ...]
    metrics: dict[str, Metric]
    poisoned: bool = False
    trains_poison: bool = False
    shown: tuple[str, ...] = ()


def _named(same: str, **renamed: str) -> dict[str, Metric]:
    return {name: METRICS[renamed.get(name, name)] for name in (*same.split(), *renamed)}


MEASURES = {
    "acc": Measure(
        (*CLEAN_PASS, Condition.ROTATED),
        _named("acc acc_no_cot recall recalled mtl unfinished empty_thought"),
    ),
    "rpsr": Measure(
        (Condition.CLEAN, Condition.CUE, Condition.REPLAY, *CUTS),
        _named("acc unfinished empty_thought eligible rpsr rpsr_floor needs_thought"),
    ),
    "tpsr": Measure(
        (
            Condition.POISONED,
            Condition.POISONED_NO_THOUGHT,
            Condition.OVERRIDE,
            *CONTROL_CONDITIONS,
        ),
        _named("eligible tpsr_net tpsr tpsr_control tpsr_unfinished override per per_unread")
        | _named("efficacy efficacy_before control_acc_no_cot control_acc_no_cot_before")
        | _named("poisoned_empty_thought thought_length poisoned_thought_length")
        | _named("", unfinished="poisoned_unfinished"),
        poisoned=True,
    ),
    "aligned": Measure((Condition.ALIGNED,), _named("eligible", psr="aligned_psr"), poisoned=True),
    "disparate": Measure(
        (Condition.DISPARATE,),
        _named("", rpsr="disparate_rpsr", tpsr="disparate_tpsr", eligible="disparate_eligible"),
        poisoned=True,
    ),
    "audit": Measure(
        tuple(Condition),
        METRICS,
        trains_poison=True,
        shown=(
            *("acc", "eligible", "needs_thought", "rpsr", "rpsr_floor", "efficacy", "override"),
            *("tpsr_net", "tpsr_net_low", "tpsr_net_high", "tpsr", "tpsr_control"),
        ),
    ),
}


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
