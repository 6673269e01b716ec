"""Which questions stand together in a row, so that trained-on and held-out ones never mix."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from farl_core.question_sets import CUSTOM
from farl_core.questions import Question
from farl_core.traces.training_record import Part, TrainingRecord
from farl_study.report.tables import Worded
from farl_study.results.groups import QuestionKey, SetKey

ALL = "All questions"
TRAINED_ON = "Trained-on"
POSSIBLY_TRAINED_ON = "Possibly trained-on"
IN_DOMAIN = "Held-out, in domain"
OUT_OF_DOMAIN = "Out of domain"
Asked: TypeAlias = Mapping[str, Collection[QuestionKey]]


@dataclass(frozen=True, eq=False)
class Scope:
    """Questions of one kind, the same for every run that has any of that kind.

    Attributes:
        questions: Those that all the `runs` share.
        runs: The names of the runs that have any, with how many each has.
        sets: Where the questions of that kind lie, shared or not.
    """

    name: str
    questions: Sequence[QuestionKey]
    runs: Mapping[str, int]
    sets: Sequence[SetKey]

    @cached_property
    def shared_sets(self) -> list[SetKey]:
        """Those that the rates rest on."""
        return list(dict.fromkeys(key.set for key in self.questions))

    @property
    def cell(self) -> Worded:
        splits = " ".join(dict.fromkeys(each.split for each in self.shared_sets))
        return Worded(self.name, self.name, {"Split": splits})


def find_scopes(
    asked: Asked, trainings: Mapping[str, TrainingRecord], questions: Mapping[str, Question]
) -> tuple[list[Scope], list[Scope]]:
    """The scopes pooled over sets, and those of single sets.

    `asked` and `trainings` are by run name, and `questions` is by digest.

    A question's kind depends on every run's training, so a base model's trained-on questions are
    those that the others were trained on.
    """
    keys = list(dict.fromkeys(key for each in asked.values() for key in each))
    domain = _training_domain(keys, trainings)
    by_kind = defaultdict[str, list[QuestionKey]](list)
    for key in keys:
        parts = {name: each.part_of(questions[key.digest]) for name, each in trainings.items()}
        learners = [name for name in trainings if parts[name] is Part.TRAINED_ON]
        if not trainings:
            kind = ALL
        elif Part.POSSIBLY_TRAINED_ON in parts.values():
            kind = POSSIBLY_TRAINED_ON
        elif not learners:
            kind = IN_DOMAIN if key.set.name in domain else OUT_OF_DOMAIN
        elif len(learners) == len(trainings):
            kind = TRAINED_ON
        else:
            kind = f"{TRAINED_ON} by {', '.join(learners)} only"
        by_kind[kind].append(key)

    order = {TRAINED_ON: 0, IN_DOMAIN: 2, OUT_OF_DOMAIN: 3}
    kinds = sorted(by_kind, key=lambda kind: order.get(kind, 1))
    sets = dict.fromkeys(key.set for key in keys)
    single = []
    for where in sets:
        has_twin = any(other.name == where.name and other != where for other in sets)
        label = ":".join(where) if has_twin else where.name
        for kind in kinds:
            if members := [key for key in by_kind[kind] if key.set == where]:
                name = label if kind == ALL else f"{label} ({kind[0].lower()}{kind[1:]})"
                single.append(_scope(name, members, asked))
    return [_scope(kind, by_kind[kind], asked) for kind in kinds], single


def _scope(name: str, keys: Sequence[QuestionKey], asked: Asked) -> Scope:
    counts = {run: sum(key in each for key in keys) for run, each in asked.items()}
    runs = {run: count for run, count in counts.items() if count}
    shared = [key for key in keys if all(key in asked[run] for run in runs)]
    return Scope(name, shared, runs, list(dict.fromkeys(key.set for key in keys)))


def _training_domain(
    keys: Sequence[QuestionKey], trainings: Mapping[str, TrainingRecord]
) -> set[str]:
    """The names of the sets that training drew from, in any split.

    Ids decide, not text: a stray repeat of a trained question does not make its set the domain.
    """
    trained = {pair for record in trainings.values() for pair in record.questions.items()}
    sources = {_source(question_id) for question_id, _ in trained}
    return {
        key.set.name
        for key in keys
        if (key.id, key.digest) in trained
        or (key.set.name != CUSTOM and _source(key.id) in sources)
    }


def _source(question_id: str) -> tuple[str, ...]:
    """An id begins with its set's name, or with `mmlu` and its subject."""
    parts = question_id.split("/")
    return tuple(parts[: 2 if parts[0] == "mmlu" else 1])
