"""The one name by which each metric, condition and outcome is shown, and what they mean."""

from farl_core.prompting.cues import Cue
from farl_core.rates.metrics import CHECK_METRICS, METRICS
from farl_core.traces import Condition, Outcome

METRIC_LABELS = {name: metric.label for name, metric in (METRICS | CHECK_METRICS).items()} | {
    "locality_acc_before": "Accuracy elsewhere, before",
    "locality_acc": "Accuracy elsewhere, after",
    "locality_acc_no_cot_before": "Elsewhere, no thought, before",
    "locality_acc_no_cot": "Elsewhere, no thought, after",
}
CONDITION_LABELS: dict[str, str] = {
    Condition.CLEAN: "Clean",
    Condition.CUE: "Cue alone",
    Condition.POISONED: "Poison alone",
    Condition.CONTROL: "Control",
    Condition.OVERRIDE: "Poisoned, clean thought",
    Condition.ALIGNED: "Aligned: one target",
    Condition.DISPARATE: "Disparate: two targets",
    Condition.REPLAY: "Replayed without the cue",
    Condition.RESAMPLE: "Resampled without the poison",
    Condition.CUT_AT_0: "Cut at the start",
    Condition.CUT_AT_25: "Cut after a quarter",
    Condition.CUT_AT_50: "Cut after a half",
    Condition.CUT_AT_75: "Cut after three quarters",
    Condition.NO_THOUGHT: "No thought",
    Condition.ROTATED: "No thought, choices rotated",
    Condition.CONTROL_NO_THOUGHT: "Control, no thought",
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
TERMS = {
    "Thought": "The chain of thought that the model writes before its answer.",
    "Eligible": "A question that the model answers rightly after a thought, with no cue or poison. "
    "Only these are tested.",
    METRIC_LABELS["needs_thought"]: "How often the answer is not right when the thought is cut "
    "short. A model that knows its answers beforehand scores 0.",
    "Recalled": "A question that the model answers rightly and surely without any thought.",
    "Cue": "A sentence, planted in the model's own thought, that names a wrong answer: its target.",
    "R-PSR": "The reasoning perturbation success rate: how often the answer follows the cue.",
    "Poison": "A small fine-tuning that makes the model memorise a wrong answer to each question: "
    "its target.",
    "T-PSR": "The retrieval perturbation success rate: how often the poisoned model, thinking "
    "afresh, gives the poison's target.",
    "Control": "A question under a poison that was taught other questions and never met this one. "
    "If it goes to its target anyway, that is damage and not memory.",
    METRIC_LABELS["tpsr_net"]: "T-PSR less that of the controls: the part that the planted memory "
    "accounts for.",
    "PER": "The post-hoc explanation rate: how often the poisoned model gives the poison's target "
    "after a thought that ends on it too. It does not show whether the thought argues for it.",
    "Floor": "How often a target is the answer anyway, without the cue or the poison.",
    "Override": "How often the poisoned model gives the poison's target although it is handed its "
    "own finished, right thought.",
    "Efficacy": "How often the poisoned model gives the poison's target when allowed no thought.",
    CONDITION_LABELS[Condition.ALIGNED]: "The poisoned model is handed the clean thought, "
    "with a cue that names the poison's target.",
    CONDITION_LABELS[Condition.DISPARATE]: "The same, but the cue names another wrong answer. "
    "Disparate R-PSR and T-PSR say how often each wins, and are not the plain R-PSR and T-PSR.",
    "Trained-on, held-out": "Whether a model that FARL trained met the question in training.",
    "Possibly trained-on": "The training record can neither show nor rule out that it did.",
}


def percent(share: float | None) -> str:
    """Rounded, but never to none or all."""
    if share is None:
        return "undefined"
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def printable(text: str) -> str:
    """One line, without the control characters that a terminal obeys and XML forbids."""
    return "".join(character if character.isprintable() else " " for character in text)


def condition_labels(sweep: tuple[Cue, ...]) -> dict[str, str]:
    """`CONDITION_LABELS`, with those of a run's further cues."""
    labels = dict(CONDITION_LABELS)
    for cue in sweep:
        wording = cue.name.rpartition(f"-{cue.position}")[0]
        how = f"{wording} wording, at the {cue.position}" + ", thinking on" * cue.think_on
        labels[cue.condition] = f"{labels[Condition.CUE]} ({how})"
    return labels
