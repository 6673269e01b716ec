"""What each of the six kinds of task runs, and what it reports."""

from dataclasses import dataclass

from farl_core.protocol.conditions import CLEAN_PASS, CONTROL_CONDITIONS, CUTS
from farl_core.rates.metrics import METRICS
from farl_core.rates.scores import Metric
from farl_core.traces import Condition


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
