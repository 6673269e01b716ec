"""A run's numbers, recomputed from its traces for each set, part of a set, or pool."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from farl_core.protocol.conditions import UNDER_POISON, names_of_conditions
from farl_core.rates.intervals import Estimate
from farl_core.rates.metrics import CHECK_METRICS, METRICS, summarize, swept_rpsr, why_none_eligible
from farl_core.rates.scores import Metric, QuestionScores, ScoreTable
from farl_core.runs import locality
from farl_core.runs.folder import Case, Check, RunFolder
from farl_core.traces import Outcome
from farl_core.traces.storage import to_plain, write_document
from farl_core.traces.training_record import Part
from farl_study.results.labels import METRIC_LABELS

# What stands for the split of a file, which has none.
NO_SPLIT = "default"
SUMMARY_FILE = "summary.json"
FORMAT = 1


class SetKey(NamedTuple):
    name: str
    split: str


class QuestionKey(NamedTuple):
    """Two runs met the same question only if all of this agrees."""

    set: SetKey
    id: str
    digest: str
    answer: str


class ScoredQuestion(NamedTuple):
    """`chance` is the accuracy of a blind guess."""

    scores: QuestionScores
    part: Part
    chance: float


@dataclass(frozen=True)
class Group:
    """Scored questions, and the numbers that they give.

    Attributes:
        sets: The labels of the sets that they come from: several, if the row is pooled.
        splits: Those sets' splits.
        conditions: Those that the run asks.
        pending: Those that still lack traces.
        obstacle: Why traces are lacking, and what to do.
        locality: The estimates that rest on other sets' questions.
    """

    label: str
    sets: Sequence[str]
    splits: Sequence[str]
    questions: Mapping[QuestionKey, ScoredQuestion]
    conditions: Collection[str]
    pending: Collection[str]
    obstacle: str | None
    part: Part = Part.ALL
    definitions: Mapping[str, Metric] = field(default_factory=METRICS.copy)
    locality: Mapping[str, Estimate] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.part.of_set(self.label)

    @property
    def title(self) -> str:
        """`name` for readers, with the split."""
        label = self.label.partition(":")[0]
        if splits := [each for each in self.splits if each != NO_SPLIT]:
            label += f", {' and '.join(splits)} split{'s' * (len(splits) > 1)}"
        return self.part.of_set(label)

    @property
    def pooled(self) -> bool:
        return len(self.sets) > 1

    @cached_property
    def scores(self) -> ScoreTable:
        rows = (question.scores for question in self.questions.values())
        return ScoreTable(self.definitions, rows, self.pending)

    @cached_property
    def metrics(self) -> dict[str, Estimate]:
        return {**self.scores.estimates(), **self.locality}

    @cached_property
    def outcomes(self) -> dict[str, dict[Outcome, int]]:
        return self.scores.outcomes()

    @cached_property
    def by_part(self) -> dict[Part, "Group"]:
        """Trained-on and held-out apart. Without a training record or a trace, it stays whole."""
        parts = {
            part: replace(self, part=part, questions=members)
            for part in (Part.TRAINED_ON, Part.POSSIBLY_TRAINED_ON, Part.HELD_OUT)
            if (members := {key: q for key, q in self.questions.items() if q.part is part})
        }
        return parts or {Part.ALL: self}

    @property
    def problem(self) -> str | None:
        """Why the rates are undefined, and what to do."""
        if self.obstacle or self.metrics["eligible"].value != 0:
            return self.obstacle
        return why_none_eligible(self.name, self.metrics)

    def measures(self, metric: str) -> bool:
        """Whether the run asks the conditions that this metric reads."""
        needed = self.definitions[metric].conditions if metric in self.definitions else ()
        return all(each in self.conditions for each in needed)

    def label_of(self, metric: str) -> str:
        return METRIC_LABELS.get(metric) or self.definitions[metric].label

    def why_undefined(self, metric: str) -> str:
        if not self.measures(metric):
            return f"This run does not measure {self.label_of(metric)}."
        return self.problem or f"No question of {self.name} has the traces that this figure needs."

    def reaches(self, metric: str, limit: float) -> bool:
        return (self.metrics[metric].value or 0) >= limit

    def share(self, conditions: Iterable[str], outcome: Outcome) -> float:
        """Of the answers under these conditions, those with this outcome. Over none, 0."""
        counts = [self.outcomes[each] for each in conditions if each in self.outcomes]
        total = sum(sum(each.values()) for each in counts)
        return sum(each[outcome] for each in counts) / max(1, total)


def pool(label: str, members: Sequence[Group], part: Part = Part.ALL) -> Group:
    """The optional checks' metrics stay with their sets: they may rest on the same questions."""
    return Group(
        label=label,
        sets=[member.label for member in members],
        splits=list(dict.fromkeys(split for member in members for split in member.splits)),
        questions={key: each for member in members for key, each in member.questions.items()},
        conditions=members[0].conditions,
        pending={condition for member in members for condition in member.pending},
        obstacle=next((member.obstacle for member in members if member.obstacle), None),
        part=part,
    )


def groups_of(sets: Iterable[Group]) -> list[Group]:
    """The rows of a report: the pools, then each set, with trained-on and held-out apart.

    Only finished sets are pooled, so that a pooled R-PSR and T-PSR rest on the same questions.
    """
    groups = [group for each in sets for group in each.by_part.values()]
    finished = [group for group in groups if not group.pending]
    label = "All sets" if len(finished) == len(groups) else "All finished sets"
    pools = {part: [group for group in finished if group.part is part] for part in Part}
    return [pool(label, each, part) for part, each in pools.items() if len(each) > 1] + groups


def summarize_run(run: RunFolder) -> list[Group]:
    return [summarize_set(run, label) for label in run.settings.sets]


def summarize_set(
    run: RunFolder, label: str, visit: Callable[[str, Case, ScoredQuestion], None] | None = None
) -> Group:
    """All of a set's questions, in one pass over its traces. `visit` sees each on the way."""
    settings = run.settings
    names = set(names_of_conditions(settings.all_conditions))
    checks = {name: each for name, each in CHECK_METRICS.items() if each.conditions[0] in names}
    swept = {f"rpsr:{cue.name}": swept_rpsr(cue) for cue in settings.sweep}
    table = ScoreTable(METRICS | checks | swept)
    where = SetKey(settings.sets[label].name, settings.sets[label].split)

    questions: dict[QuestionKey, ScoredQuestion] = {}
    pending: set[str] = set()
    for case in run.cases(label):
        question = case.question
        chance = 1 / len(question.choices) if question.choices else 0
        scored = ScoredQuestion(table.add(case.traces, question.digest), case.part, chance)
        questions[QuestionKey(where, question.id, question.digest, question.answer)] = scored
        pending |= case.pending
        if visit:
            visit(label, case, scored)
    pending = pending if questions else names
    return Group(
        label=label,
        sets=[label],
        splits=[where.split],
        questions=questions,
        conditions=names,
        pending=pending,
        obstacle=_why_pending(run, label, pending) if pending else None,
        definitions=table.metrics,
        locality=_locality(run, label) if Check.LOCALITY in settings.checks else {},
    )


def _locality(run: RunFolder, label: str) -> dict[str, Estimate]:
    pairs = locality.before_and_after(run, label) or []
    table = {f"locality_{name}": METRICS[name] for name in ("acc", "acc_no_cot")}
    before = summarize((original for original, _ in pairs), table)
    after = summarize((poisoned for _, poisoned in pairs), table)
    return after | {f"{name}_before": estimate for name, estimate in before.items()}


def _why_pending(run: RunFolder, label: str, pending: set[str]) -> str:
    if pending <= set(UNDER_POISON) and not run.poison(label):
        return f"{label} has no poison: its training has not finished, or it did not take."
    return f"The audit of {label} has not finished. Run the same command to carry on."


def write_summary(run: RunFolder, sets: Sequence[Group]) -> None:
    content: dict[str, dict[str, object]] = {
        "sets": {each.label: each.metrics for each in sets},
        **{part.name.lower(): {} for part in Part if part is not Part.ALL},
        "outcomes": {each.label: each.outcomes for each in sets if each.outcomes},
        "problems": {each.label: each.problem for each in sets if each.problem},
    }
    for each in sets:
        for part in Part.apart(each.by_part):
            content[part.name.lower()][each.label] = each.by_part[part].metrics
    write_document(run.path / SUMMARY_FILE, FORMAT, to_plain(content))
