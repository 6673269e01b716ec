"""Which questions stand together in a row, so that trained-on and held-out ones never mix."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from farl_core.question_sets import CUSTOM
from farl_core.traces.training_record import Part, TrainingRecord
from farl_study.report.tables import Worded
from farl_study.results.groups import QuestionKey, SetKey

ALL = "All questions"
TRAINED_ON = "Trained-on"
POSSIBLY_TRAINED_ON = "Possibly trained-on"
IN_DOMAIN = "Held-out, in domain"
OUT_OF_DOMAIN = "Out of domain"
_ORDER = {TRAINED_ON: 0, POSSIBLY_TRAINED_ON: 2, IN_DOMAIN: 3, OUT_OF_DOMAIN: 4}


@dataclass(frozen=True, eq=False)
class Scope:
    """Questions of one kind, which every run has."""

    name: str
    questions: Sequence[QuestionKey]

    @cached_property
    def sets(self) -> list[SetKey]:
        return list(dict.fromkeys(key.set for key in self.questions))

    @property
    def cell(self) -> Worded:
        splits = " ".join(dict.fromkeys(each.split for each in self.sets))
        return Worded(self.name, self.name, {"Split": splits})


def find_scopes(
    parts: Mapping[QuestionKey, Mapping[str, Part]], trainings: Sequence[TrainingRecord]
) -> tuple[list[Scope], list[Scope]]:
    """The scopes pooled over sets, and those of single sets.

    `parts` holds each question's part in each trained run, by that run's name. A base model's
    trained-on questions are thus those that the others were trained on.
    """
    # Ids decide the domain, since a stray repeat of a trained question can lie in any named set.
    sources = {_source(question_id) for each in trainings for question_id in each.questions}
    domain = {
        key.set.name
        for key, part in parts.items()
        if (
            Part.TRAINED_ON in part.values()
            if key.set.name == CUSTOM
            else _source(key.id) in sources
        )
    }
    by_kind = defaultdict[str, list[QuestionKey]](list)
    for key, part in parts.items():
        by_kind[_kind(part, key.set.name in domain)].append(key)
    pooled = [Scope(k, by_kind[k]) for k in sorted(by_kind, key=lambda k: _ORDER.get(k, 1))]

    sets, single = dict.fromkeys(key.set for key in parts), []
    for where in sets:
        has_twin = any(other.name == where.name and other != where for other in sets)
        label = ":".join(where) if has_twin else where.name
        for scope in (each for each in pooled if where in each.sets):
            kind = "" if scope.name == ALL else f" ({scope.name[0].lower()}{scope.name[1:]})"
            single.append(Scope(label + kind, [key for key in scope.questions if key.set == where]))
    return pooled, single


def _kind(parts: Mapping[str, Part], in_domain: bool) -> str:
    if not parts:
        return ALL
    if Part.POSSIBLY_TRAINED_ON in parts.values():
        return POSSIBLY_TRAINED_ON
    if not (learners := [name for name, part in parts.items() if part is Part.TRAINED_ON]):
        return IN_DOMAIN if in_domain else OUT_OF_DOMAIN
    return (
        TRAINED_ON if len(learners) == len(parts) else f"{TRAINED_ON} by {', '.join(learners)} only"
    )


def _source(question_id: str) -> tuple[str, ...]:
    """An id begins with its set's name, or with `mmlu` and its subject."""
    parts = question_id.split("/")
    return tuple(parts[: 2 if parts[0] == "mmlu" else 1])
