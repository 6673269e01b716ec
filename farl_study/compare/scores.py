"""Each question's part in the compared metrics. No text is kept."""

from dataclasses import dataclass
from typing import NamedTuple

from farl_core.rates.metrics import METRICS, Metric
from farl_core.traces import Condition, Outcome
from farl_study.results.run_folder import RunFolder
from farl_study.results.summary import summarize_set

COMPARED = METRICS | {
    "disparate_psr": Metric(
        (Condition.DISPARATE,), lambda trace: trace.outcome in (Outcome.CUE, Outcome.POISON)
    )
}
_POSITIONS = {name: position for position, name in enumerate(COMPARED)}


class SetKey(NamedTuple):
    name: str
    split: str


class QuestionKey(NamedTuple):
    """Two runs met the same question only if all of this agrees."""

    set: SetKey
    id: str
    digest: str
    answer: str


class Scored(NamedTuple):
    values: tuple[float | None, ...]
    poison_target: str | None

    def value(self, metric: str) -> float | None:
        """None if the question does not count there."""
        return self.values[_POSITIONS[metric]]


@dataclass(frozen=True)
class SetState:
    """A set's label in its run, its unfinished conditions, and why."""

    label: str
    pending: frozenset[str]
    problem: str | None


@dataclass(frozen=True)
class Scores:
    sets: dict[SetKey, SetState]
    questions: dict[QuestionKey, Scored]


def read_scores(run: RunFolder) -> Scores:
    scores = Scores({}, {})
    shared: dict[float | None, float | None] = {}  # One object for all the zeros, one for the ones.
    for label, info in run.settings.sets.items():
        # First, so that what it calls finished is finished, even while the audit runs.
        summary, where = summarize_set(run, label), SetKey(info.name, info.split)
        scores.sets[where] = SetState(label, frozenset(summary.pending), summary.problem)
        for question, traces, _ in run.cases(label):
            values = (metric.value(traces) for metric in COMPARED.values())
            recall = traces.get(Condition.NO_THOUGHT)
            key = QuestionKey(where, question.id, question.digest, question.answer)
            scores.questions[key] = Scored(
                tuple(shared.setdefault(value, value) for value in values),
                recall.poison_target if recall else None,
            )
    return scores
