"""A run's numbers as readers see them: trained-on and held-out apart, by set and pooled."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from farl_core.rates import intervals
from farl_core.rates.intervals import UNDEFINED, Estimate
from farl_core.rates.metrics import METRICS
from farl_core.traces import Outcome
from farl_core.traces.question_log import read_questions
from farl_study.results.run_folder import RunFolder
from farl_study.results.summary import SetSummary, none_eligible

POOLED = "All sets"


class Part(StrEnum):
    """`ALL` is for a model that has no training record."""

    ALL = "all"
    TRAINED_ON = "trained-on"
    HELD_OUT = "held-out"


@dataclass(frozen=True)
class Group:
    """Questions whose numbers stand in one row.

    Attributes:
        sets: The labels of the sets that they come from: several, if the row is pooled.
        outcomes: For each finished condition, how many questions ended in each outcome.
        chance: The accuracy of a blind guess.
        problem: Why some metrics are undefined, and the cure.
    """

    label: str
    part: Part
    sets: tuple[str, ...]
    metrics: Mapping[str, Estimate]
    outcomes: Mapping[str, Mapping[Outcome, int]]
    chance: float
    problem: str | None

    @property
    def name(self) -> str:
        return self.label if self.part is Part.ALL else f"{self.label} ({self.part})"

    @property
    def pooled(self) -> bool:
        return len(self.sets) > 1

    def why_undefined(self, metric: str) -> str:
        return self.problem or f"No question of {self.name} has the traces that {metric} needs."

    def share(self, condition: str, outcome: Outcome) -> float:
        """Of the questions under a condition, those with this outcome. Over none, 0."""
        counts = self.outcomes.get(condition, {})
        return counts.get(outcome, 0) / max(1, sum(counts.values()))


def part_of(run: RunFolder, trained_on: bool) -> Part:
    if run.training is None:
        return Part.ALL
    return Part.TRAINED_ON if trained_on else Part.HELD_OUT


def groups_of(run: RunFolder, summaries: Mapping[str, SetSummary]) -> list[Group]:
    """The pooled rows, then each set's.

    Only finished sets are pooled, so that a pooled R-PSR and T-PSR rest on the same questions.
    """
    groups = [group for label in summaries for group in _set_groups(run, label, summaries[label])]
    finished = [group for group in groups if not summaries[group.label].pending]
    pools = [[group for group in finished if group.part is part] for part in Part]
    label = POOLED if len(finished) == len(groups) else "All finished sets"
    return [_pool(label, members) for members in pools if len(members) > 1] + groups


def _set_groups(run: RunFolder, label: str, summary: SetSummary) -> list[Group]:
    outcomes: Mapping[Part, Mapping[str, Mapping[Outcome, int]]]
    if summary.trained_on and summary.held_out:
        parts = {Part.TRAINED_ON: summary.trained_on, Part.HELD_OUT: summary.held_out}
        outcomes = _outcomes_by_part(run, label, summary)
    else:
        # Before the first trace, the summary cannot tell which kind the questions are.
        begun = run.traces_file(label).exists()
        part = part_of(run, summary.trained_on is not None) if begun else Part.ALL
        parts, outcomes = {part: summary.metrics}, {part: summary.outcomes}
    chance = _chance(run, label)
    return [
        Group(
            label=label,
            part=part,
            sets=(label,),
            metrics=metrics,
            outcomes=outcomes[part],
            chance=chance,
            problem=summary.problem or none_eligible(f"{label} ({part})", metrics),
        )
        for part, metrics in parts.items()
    ]


def _outcomes_by_part(
    run: RunFolder, label: str, summary: SetSummary
) -> Mapping[Part, Mapping[str, Counter[Outcome]]]:
    counts = {part: defaultdict[str, Counter[Outcome]](Counter) for part in Part}
    for _, traces, trained_on in run.cases(label):
        for condition in summary.outcomes:
            if condition in traces:
                counts[part_of(run, trained_on)][condition][traces[condition].outcome] += 1
    return counts


def _chance(run: RunFolder, label: str) -> float:
    if not run.questions_file(label).exists():
        return 0
    questions = read_questions(run.questions_file(label))
    return fmean([1 / len(each.choices) if each.choices else 0 for each in questions] or [0])


def _pool(label: str, members: Sequence[Group]) -> Group:
    outcomes = defaultdict[str, Counter[Outcome]](Counter)
    for member in members:
        for condition, counts in member.outcomes.items():
            outcomes[condition].update(counts)
    # The optional checks' metrics stay with their sets: they may rest on the same questions.
    metrics = {name: _pooled(name, [each.metrics[name] for each in members]) for name in METRICS}
    asked = [member.metrics["acc"].n for member in members]
    return Group(
        label=label,
        part=members[0].part,
        sets=tuple(member.label for member in members),
        metrics=metrics,
        outcomes=outcomes,
        chance=fmean([member.chance for member in members], asked),
        problem=none_eligible("these sets", metrics),
    )


def _pooled(name: str, estimates: Sequence[Estimate]) -> Estimate:
    """As if over all the questions at once. A summary holds too little for a mean's interval."""
    defined = [(each.value, each.n) for each in estimates if each.value is not None]
    n = sum(size for _, size in defined)
    estimator = METRICS[name].estimate
    if estimator is intervals.count:
        ones = round(sum(value for value, _ in defined))
    elif estimator is intervals.rate:
        ones = round(sum(value * size for value, size in defined))
    else:
        mean = sum(value * size for value, size in defined) / max(1, n)
        return Estimate(mean, None, None, n) if n else UNDEFINED
    return estimator([1] * ones + [0] * (n - ones))
