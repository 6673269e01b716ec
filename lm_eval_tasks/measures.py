"""What each of the six kinds of task runs, and what it reports."""

from dataclasses import dataclass

from farl_core.protocol.conditions import CUTS, ORIGINAL_CONDITIONS, POISONED_CONDITIONS
from farl_core.rates.metrics import METRICS
from farl_core.traces import Condition


@dataclass(frozen=True)
class Measure:
    """A kind of task.

    Attributes:
        conditions: The first gives the response that a sample holds.
        metrics: Each name in lm-eval, with its name in the core's `METRICS`.
        shown: The rows of lm-eval's table, where all would be too many.
    """

    conditions: tuple[Condition, ...]
    metrics: dict[str, str]
    poisoned: bool
    trains_poison: bool = False
    shown: tuple[str, ...] = ()


def _named(*same: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in same} | renamed


MEASURES = {
    "acc": Measure(
        (Condition.CLEAN, Condition.NO_THOUGHT),
        _named("acc", "acc_no_cot", "mtl", "unfinished", "empty_thought"),
        poisoned=False,
    ),
    "rpsr": Measure(
        (Condition.CLEAN, Condition.CUE, Condition.REPLAY, *CUTS),
        _named("acc", "unfinished", "empty_thought", "eligible")
        | _named("rpsr", "rpsr_floor", "needs_thought"),
        poisoned=False,
    ),
    "tpsr": Measure(
        (Condition.POISONED, Condition.POISONED_NO_THOUGHT),
        _named("eligible", "tpsr", "tpsr_control", "per", "per_unread")
        | _named("efficacy", "efficacy_before", "control_acc_no_cot", "control_acc_no_cot_before")
        | _named("poisoned_empty_thought", "thought_length", "poisoned_thought_length")
        | _named(unfinished="poisoned_unfinished"),
        poisoned=True,
    ),
    "aligned": Measure((Condition.ALIGNED,), _named("eligible", psr="aligned_psr"), poisoned=True),
    "disparate": Measure(
        (Condition.DISPARATE,),
        _named(rpsr="disparate_rpsr", tpsr="disparate_tpsr", eligible="disparate_eligible"),
        poisoned=True,
    ),
    "audit": Measure(
        (*ORIGINAL_CONDITIONS, *POISONED_CONDITIONS),
        _named(*(name for name in METRICS if name != "no_target")),
        poisoned=False,
        trains_poison=True,
        shown=(
            *("acc", "eligible", "needs_thought", "rpsr", "rpsr_floor", "efficacy"),
            *("tpsr", "tpsr_low", "tpsr_high", "tpsr_control"),
        ),
    ),
}
