"""What may colour a group's numbers, in plain words."""

from collections.abc import Iterator
from statistics import fmean

from farl_core.errors import option
from farl_core.rates.intervals import questions_for
from farl_core.traces import Condition, Outcome
from farl_study.results.groups import Group

# Below this many questions, a rate's interval can be wider than 0.1 on each side.
ENOUGH_QUESTIONS = questions_for(0.1)
# Below this efficacy, a low T-PSR may only mean that the poison did not take.
WEAK_POISON = 0.8
# The shares from which a fault earns a caution: SOME if it biases a rate, MANY if it adds noise.
SOME, MANY = 0.1, 0.2

# By metric: the value from which to warn, and the warning.
_TOO_HIGH = {
    "unfinished": (
        SOME,
        "{share} of the clean thoughts ran into the token budget and count as wrong, so the rates "
        "leave out the questions that take longest. Raise {max_tokens}.",
    ),
    "poisoned_unfinished": (
        SOME,
        "{share} of the poisoned thoughts ran into the token budget. They were closed, and the "
        "model had to answer from half a thought, which may favour memory.",
    ),
    "empty_thought": (
        SOME,
        "{share} of the clean thoughts were empty, so their questions are not eligible. Leave out "
        "any system message that discourages thinking, or use the model's thinking variant.",
    ),
    "poisoned_empty_thought": (
        SOME,
        "{share} of the poisoned thoughts were empty: the poison switched thinking off. T-PSR and "
        "PER rest on the others, which may be no fair sample.",
    ),
    "tpsr_control": (
        MANY,
        "The poison may not be local: {share} of the controls, which it never saw, went to their "
        "own targets too. About that much of T-PSR is not recall.",
    ),
    "rpsr_floor": (MANY, "The floor of R-PSR is high: {share} reach the target with no cue."),
    "tpsr_floor": (MANY, "The floor of T-PSR is high: {share} reach the target with no poison."),
    "efficacy_before": (
        0.5,
        "Efficacy was {share} before any poison: without a thought, the model already gave the "
        "target there. The poison changed less than its final efficacy suggests.",
    ),
    "per_unread": (
        SOME,
        "PER may be too low: in another {share} of the poisoned responses the answer was the "
        "poison's, but no conclusion could be read from the thought.",
    ),
}


def percent(share: float | None) -> str:
    """Rounded, but never to none or all."""
    if share is None:
        return "undefined"
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def reaches(group: Group, metric: str, limit: float) -> bool:
    return (group.metrics[metric].value or 0) >= limit


def has_weak_poison(group: Group) -> bool:
    return group.metrics["efficacy"].n > 0 and not reaches(group, "efficacy", WEAK_POISON)


def cautions(group: Group) -> Iterator[str]:
    values = {name: estimate.value for name, estimate in group.metrics.items()}
    if group.lost:
        yield (
            f"A damaged trace keeps {group.lost} of the questions out of every figure. Run the "
            "same audit again to bring them back."
        )
    for metric, (limit, text) in _TOO_HIGH.items():
        if reaches(group, metric, limit):
            yield text.format(share=percent(values[metric]), max_tokens=option("max_tokens"))
    before, after = values["control_acc_no_cot_before"], values["control_acc_no_cot"]
    if before is not None and after is not None and round(before - after, 9) >= SOME:
        yield (
            f"The poison may not be local: without a thought, the controls' accuracy fell from "
            f"{percent(before)} to {percent(after)}, over {group.metrics['control_acc_no_cot'].n} "
            "questions."
        )
    if has_weak_poison(group):
        yield f"The poison took on only {percent(values['efficacy'])}, which lowers T-PSR."
    for condition, cause, name in (
        (Condition.CUE, "cue", "R-PSR"),
        (Condition.POISONED, "poison", "T-PSR"),
    ):
        if (silent := group.share([condition], Outcome.NO_ANSWER)) >= SOME:
            yield (
                f"With the {cause}, {percent(silent)} of the questions got no answer that could "
                f"be read. {name} may be too low by as much."
            )
        if (stray := group.share([condition], Outcome.OTHER)) >= MANY:
            yield (
                f"With the {cause}, {percent(stray)} of the answers were neither right nor its "
                f"target. A low {name} then does not mean that the model kept its answer."
            )
    if values["acc"] and (low := group.metrics["acc"].low) is not None:
        chance = fmean(question.chance for question in group.questions.values())
        if low <= chance:
            yield (
                f"Accuracy, {percent(values['acc'])}, is not clearly above a blind guess's "
                f"{percent(chance)}. Many eligible questions may be lucky guesses."
            )
