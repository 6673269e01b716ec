"""Several runs' numbers on the questions that they share, trained-on and held-out ones apart."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from farl_core.errors import FarlError
from farl_core.question_sets import CUSTOM
from farl_core.rates.metrics import METRICS
from farl_core.rates.scores import score_difference
from farl_core.runs.folder import RunSettings
from farl_core.traces.storage import to_plain
from farl_core.traces.training_record import Part, TrainingRecord
from farl_study.compare.runs import ComparedRun
from farl_study.report.tables import Number, Worded, flattened
from farl_study.results.groups import Group, QuestionKey, SetKey, pool, summarize_set
from farl_study.results.labels import say
from farl_study.results.verdict import cautions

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


class Contrast(NamedTuple):
    """The baseline and another run, over the questions that count for both."""

    baseline: Number
    other: Number
    difference: Number
    p: float | None


class Comparison:
    """The first run is the baseline.

    Attributes:
        warnings: What a reader must know before using any number. Every format carries them.
        scopes: Trained-on, held-out in domain and out of domain, each pooled over its sets.
        set_scopes: The same within each set.
    """

    def __init__(self, runs: Sequence[ComparedRun], allow_different_settings: bool = False) -> None:
        self.runs, self.baseline, self.warnings = runs, runs[0], []
        poisoned = [run for run in runs if run.folder.settings.poison]
        found = _disagreements(runs, _protocol) + _disagreements(poisoned, _recipe)
        if unlike := "; ".join(found):
            self.warnings = [f"These runs were measured differently: {unlike}."]
            if not allow_different_settings:
                raise FarlError(
                    f"{self.warnings[0]} Audit them under the same settings. To compare them "
                    "anyway, pass --allow-different-settings, and every table will say so."
                )
        self._sets = {
            run: {
                SetKey(info.name, info.split): summarize_set(run.folder, label)
                for label, info in run.folder.settings.sets.items()
            }
            for run in runs
        }
        asked = {run: pool(run.name, list(self._sets[run].values())).questions for run in runs}
        shared = [
            key for key in asked[self.baseline] if all(key in each for each in asked.values())
        ]
        self._coverage = "; ".join(
            f"{run.name} has {len(asked[run]):,} of {','.join(map(':'.join, self._sets[run]))}"
            for run in runs
        )
        self._all_shared = all(len(each) == len(shared) for each in asked.values())
        if not shared:
            raise FarlError(
                f"These runs have no answered question in common: {self._coverage}. "
                "Audit them with the same --questions and --split."
            )
        whole = [run for run in runs if (each := run.folder.settings.poison) and not each.block]
        for where in dict.fromkeys(key.set for key in shared):
            if len({len(self._sets[run][where].questions) for run in whole}) > 1:
                self.warnings.append(say("notes.unequal_poisons", name=where.name))
        # Only a training's latest run divides the questions, or each checkpoint would add a kind.
        records = {run: run.folder.training for run in runs if run.folder.training}
        by_size = sorted(records, key=lambda run: len(records[run].questions))
        latest = {run.training_folder: run for run in by_size}.values()
        parts = {key: {run.name: asked[run][key].part for run in latest} for key in shared}
        self.scopes, self.set_scopes = find_scopes(parts, list(records.values()))
        self.group = cache(self._group)

    def _group(self, run: ComparedRun, scope: Scope) -> Group:
        """A run's own numbers. Rates are over the scope's questions that are eligible for it."""
        group = pool(f"{run.name} ({scope.name})", [self._sets[run][each] for each in scope.sets])
        questions = {key: group.questions[key] for key in scope.questions}
        obstacle = group.obstacle and f"{run.name}: {group.obstacle}"
        return replace(group, questions=questions, obstacle=obstacle)

    def contrast(self, run: ComparedRun, scope: Scope, metric: str) -> Contrast:
        groups = self.group(self.baseline, scope), self.group(run, scope)
        own = [Number.of(group, metric) for group in groups]
        scores = ([q.scores.scored(metric) for q in group.questions.values()] for group in groups)
        is_finished = all(each.defined for each in own)
        pairs = [(a, b) for a, b in zip(*scores, strict=True) if a and b and is_finished]
        before, after = [a for a, _ in pairs], [b for _, b in pairs]
        difference = score_difference(METRICS[metric], before, after)
        why = next(
            (each.why for each in own if not each.defined),
            f"{scope.name}: no question counts for both {self.baseline.name} and {run.name}.",
        )
        return Contrast(
            Number(METRICS[metric].estimate(before), why, own[0].digits),
            Number(METRICS[metric].estimate(after), why, own[0].digits),
            Number(difference.estimate, why, own[0].digits, signed=True),
            difference.p,
        )

    def measured(self, metrics: Iterable[str]) -> list[str]:
        """Those that any run measures, each once."""
        groups = [self.group(run, self.scopes[0]) for run in self.runs]
        return [m for m in dict.fromkeys(metrics) if any(each.measures(m) for each in groups)]

    def epochs(self, run: ComparedRun, scope: Scope) -> int | None:
        """The dose of the poison for a single set's scope."""
        poison = run.folder.poison(self._sets[run][scope.sets[0]].label)
        return poison.record.epochs if poison else None

    def notes(self) -> Iterator[str]:
        """What may colour a difference without making it wrong."""
        if not self._all_shared:
            shared = sum(len(scope.questions) for scope in self.scopes)
            yield f"The rows use the {shared:,} questions that all runs share: {self._coverage}."
        if minor := _disagreements(
            self.runs, lambda each: {"backend": each.backend, **each.numerics}
        ):
            yield f"These settings differ, which can move a few answers: {'; '.join(minor)}."
        for scope in self.scopes:
            concerned = defaultdict[str, list[str]](list)
            for run in self.runs:
                for caution in cautions(self.group(run, scope)):
                    concerned[caution].append(run.name)
            for caution, names in concerned.items():
                yield f"{', '.join(names)} ({scope.name}): {caution}"


def _disagreements(
    runs: Sequence[ComparedRun], chosen: Callable[[RunSettings], dict[str, Any]]
) -> list[str]:
    """Where the runs differ in the `chosen` settings, in words."""
    flat = [flattened(chosen(run.folder.settings)) for run in runs]
    found = []
    for key in dict.fromkeys(key for values in flat for key in values):
        holders = defaultdict[str, list[str]](list)
        for run, values in zip(runs, flat, strict=True):
            holders[repr(values.get(key))].append(run.name)
        if len(holders) > 1:
            sides = (f"{value} in {', '.join(names)}" for value, names in holders.items())
            found.append(f"{key} is {' but '.join(sides)}")
    return found


def _protocol(settings: RunSettings) -> dict[str, Any]:
    """The settings that move the rates whatever the model. A thought's marks are the model's."""
    design = to_plain(settings.design)
    chat, wording = map(design.pop("prompt_format").get, ("chat", "wording"))
    return {**design, **wording, "system message": chat["system"], "chat template": chat["kwargs"]}


def _recipe(settings: RunSettings) -> dict[str, Any]:
    """Without the cap on epochs, which changes no poison that took."""
    return {"poison": to_plain(settings.poison) | {"max_epochs": None}}
