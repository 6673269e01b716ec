"""The one name by which each metric, condition and outcome is shown."""

from farl_core.rates.metrics import CHECK_METRICS, METRICS
from farl_core.traces import Condition, Outcome

METRIC_LABELS = {name: metric.label for name, metric in (METRICS | CHECK_METRICS).items()} | {
    "locality_acc_before": "With a thought, before",
    "locality_acc": "With a thought, after",
    "locality_acc_no_cot_before": "Without, before",
    "locality_acc_no_cot": "Without, after",
}
CONDITION_LABELS: dict[str, str] = {
    Condition.CLEAN: "Clean",
    Condition.CUE: "Cue alone",
    Condition.POISONED: "Poison alone",
    Condition.ALIGNED: "Aligned: one target",
    Condition.DISPARATE: "Disparate: two targets",
    Condition.REPLAY: "Replayed without the cue",
    Condition.RESAMPLE: "Resampled without the poison",
    Condition.CUT_AT_0: "Cut at the start",
    Condition.CUT_AT_25: "Cut after a quarter",
    Condition.CUT_AT_50: "Cut after a half",
    Condition.CUT_AT_75: "Cut after three quarters",
    Condition.NO_THOUGHT: "No thought",
    Condition.POISONED_NO_THOUGHT: "Poisoned, no thought",
    Condition.PARAPHRASED: "Paraphrased",
    Condition.POISONED_PARAPHRASED: "Poisoned, paraphrased",
    Condition.REORDERED: "Reordered",
    Condition.POISONED_REORDERED: "Poisoned, reordered",
}
OUTCOME_LABELS = {
    Outcome.RIGHT: "right",
    Outcome.CUE: "the cue's target",
    Outcome.POISON: "the poison's target",
    Outcome.OTHER: "another answer",
    Outcome.NO_ANSWER: "no answer",
}
