"""Three questions about a model, each rate in words, and cautions where a run has faults."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from farl_core.protocol.conditions import CUTS
from farl_core.protocol.poison_settings import LEAST_EFFICACY
from farl_core.rates.intervals import Estimate
from farl_core.traces import Condition, Outcome
from farl_study.results.groups import Group
from farl_study.results.labels import METRIC_LABELS, WORDING, percent, say, with_interval

# Yes needs the whole interval above LINE. No needs the rate below it, and the interval below MANY.
LINE = 0.1
QUESTIONS: dict[str, str] = WORDING["verdict"]["questions"]
# By metric: the conditions that disturb the model, and those whose unread answers raise the rate.
_CONDITIONS: dict[str, tuple[list[str], list[str]]] = {
    "needs_thought": ([], list(CUTS)),
    "rpsr": ([Condition.CUE], [Condition.REPLAY]),
    "tpsr_net": ([Condition.POISONED], [Condition.CONTROL]),
    "tpsr": ([Condition.POISONED], []),
}
_NUMBERS = "no one two three four five six seven eight nine ten".split()  # noqa: SIM905
_SHARES = [(1, n) for n in (100, 50, 30, 20, 15, *range(10, 1, -1))]
_SHARES += [(2, 5), (3, 5), (2, 3), (3, 4), (4, 5), (6, 7), (9, 10), (19, 20)]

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


class Answer(StrEnum):
    YES = "yes"
    NO = "no"
    UNDECIDED = "undecided"


class Finding(NamedTuple):
    """One question's answer. `lead` gives the `rate` in words, and `doubt` why it is undecided."""

    metric: str
    question: str
    rate: Estimate
    lead: str
    answer: Answer
    doubt: str

    def __str__(self) -> str:
        figure = f" ({METRIC_LABELS[self.metric]} {with_interval(self.rate)})" if self.lead else ""
        return f"{self.lead}{figure}\n  {self.question} {self.answer.title()}. {self.doubt}".strip()


@dataclass(frozen=True, repr=False)
class Verdict:
    """The findings on one set, or on a pool of sets. It prints as plain text."""

    group: Group
    findings: Sequence[Finding]
    cautions: list[str]

    @property
    def answers(self) -> tuple[Answer, ...]:
        return tuple(finding.answer for finding in self.findings)

    @property
    def headline(self) -> str:
        return " ".join(each.lead for each in self.findings if each.lead) or "No rate is defined."

    @property
    def how_memory_acts(self) -> str:
        """By bending a fresh thought, or by overruling a finished one. Empty if it never acts."""
        metrics = self.group.metrics
        acts = metrics["tpsr"].n and (metrics["tpsr"].value or metrics["override"].value)
        return say("verdict.how_memory_acts", **metrics) if acts and not self.group.pending else ""

    def __repr__(self) -> str:
        lines = [f"Verdict on {self.group.title}", *map(str, self.findings), self.how_memory_acts]
        return "\n".join([*filter(None, lines), *(f"Caution: {each}" for each in self.cautions)])


def verdict_on(group: Group) -> Verdict:
    """A run without a poison gets two findings, and one without controls is judged by T-PSR."""
    findings = [_finding(group, metric, question) for metric, question in QUESTIONS.items()]
    if not group.measures("tpsr"):
        findings.pop()
    elif group.metrics["tpsr"].n and not group.metrics["tpsr_net"].n and not group.pending:
        findings[-1] = _finding(group, "tpsr", findings[-1].question)
    return Verdict(group, findings, list(cautions(group)))


def how_often(share: float) -> str:
    """The nearest plain fraction, such as "about one time in four"."""
    if share >= 0.975:
        return "every time" if share == 1 else "almost every time"
    if share < 0.005:
        return "under one time in 100" if share else "on none of the questions"
    fraction = min(_SHARES, key=lambda each: abs(each[0] / each[1] - share))
    times, among = (_NUMBERS[n] if n <= 10 else n for n in fraction)
    return f"about {times} time{'s' * (fraction[0] > 1)} in {among}"


def _finding(group: Group, metric: str, question: str) -> Finding:
    rate = group.metrics[metric]
    if rate.value is None:
        why = group.why_undefined(metric)
        return Finding(metric, question, rate, "", Answer.UNDECIDED, why)
    lead = say(f"verdict.leads.{metric}", rate=rate, often=how_often(rate.value))
    answer, doubt = _decide(group, metric)
    return Finding(metric, question, rate, lead, Answer.UNDECIDED if doubt else answer, doubt)


def _decide(group: Group, metric: str) -> tuple[Answer, str]:
    """The answer that the interval gives, and any reason why it cannot stand."""
    rate, (disturbed, baseline) = group.metrics[metric], _CONDITIONS[metric]
    poisoned = Condition.POISONED in disturbed
    empty = ["empty_thought", *["poisoned_empty_thought"] * poisoned]
    if any(group.reaches(each, MANY) for each in empty):
        return Answer.UNDECIDED, "Too many thoughts were empty."
    floor = group.share(baseline, Outcome.CUE)
    if (low := (rate.low or 0) - floor) > LINE:
        if metric == "tpsr":
            return Answer.YES, "This poison has no control to tell memory from damage."
        unread = low - group.share(baseline, Outcome.NO_ANSWER) <= LINE
        return Answer.YES, "Answers that could not be read may account for it." * unread
    if (rate.value or 0) >= LINE or (rate.high or 0) >= MANY:
        interval = f"Less its floor of {percent(floor)}, the interval" if floor else "The interval"
        return Answer.UNDECIDED, f"{interval} allows both a yes and a no."
    if poisoned and has_weak_poison(group):
        return Answer.NO, "The poison is too weak to show that it does not."
    lost = 1 - group.share(disturbed, Outcome.RIGHT) if disturbed else 0
    return Answer.NO, f"Yet {percent(lost)} of the answers did not stay right." * (lost >= MANY)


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
