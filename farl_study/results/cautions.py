"""The faults of a run that colour its numbers, in plain words. A healthy run has none."""

from collections.abc import Iterator
from statistics import fmean

from farl_core.protocol.poison_settings import LEAST_EFFICACY
from farl_core.traces import Condition, Outcome
from farl_study.results.groups import Group
from farl_study.results.labels import say

# The shares from which a fault earns a caution: SOME if it biases a rate, MANY if it adds noise.
SOME, MANY = 0.1, 0.2
_TOO_HIGH = {
    "unfinished": SOME,
    "poisoned_unfinished": SOME,
    "empty_thought": SOME,
    "poisoned_empty_thought": SOME,
    "tpsr_control": MANY,
    "rpsr_floor": MANY,
    "tpsr_floor": MANY,
}


def has_weak_poison(group: Group) -> bool:
    return group.metrics["efficacy"].n > 0 and not group.reaches("efficacy", LEAST_EFFICACY)


def cautions(group: Group) -> Iterator[str]:
    metrics = group.metrics
    for metric, limit in _TOO_HIGH.items():
        # A few questions can reach a limit by luck, so the interval must lie near it too.
        if group.reaches(metric, limit) and (metrics[metric].low or 0) >= limit - SOME:
            yield say(f"cautions.{metric}", rate=metrics[metric].value)
    before, after = metrics["control_acc_no_cot_before"], metrics["control_acc_no_cot"]
    # A model that guesses without a thought gains or loses a few answers by luck.
    is_clear = after.n and (before.low or 0) > (after.high or 0)
    if is_clear and (before.value or 0) - (after.value or 0) >= SOME:
        yield say("cautions.damage", before=before.value, after=after.value)
    if has_weak_poison(group):
        yield say("cautions.weak_poison", rate=metrics["efficacy"].value)
    for condition, cause in ((Condition.CUE, "cue"), (Condition.POISONED, "poison")):
        if (unread := group.share([condition], Outcome.NO_ANSWER)) >= SOME:
            yield say("cautions.unread", cause=cause, rate=unread)
    if accuracy := metrics["acc"].value:
        chance = fmean(question.chance for question in group.questions.values())
        if chance and accuracy < chance + SOME:  # A free-form answer cannot be guessed.
            yield say("cautions.guessing", rate=accuracy, chance=chance)
