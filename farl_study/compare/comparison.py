"""Several runs' numbers on the questions that they share, and their paired differences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from farl_core.errors import FarlError
from farl_core.rates import paired
from farl_core.rates.metrics import METRICS
from farl_study.compare.checkpoints import is_earlier
from farl_study.compare.runs import ComparedRun
from farl_study.compare.scopes import Scope, find_scopes
from farl_study.compare.settings import different_settings, minor_differences
from farl_study.report.tables import Number
from farl_study.results.cautions import cautions
from farl_study.results.groups import Group, SetKey, pool
from farl_study.results.summary import summarize_set


class Contrast(NamedTuple):
    """The baseline and another run, over the questions that count for both."""

    baseline: Number
    other: Number
    difference: Number
    p: float | None


class Comparison:
    """The first run is the baseline.

    Attributes:
        scopes: Trained-on, held-out in domain and out of domain, each pooled over its sets.
        set_scopes: The same within each set.
    """

    def __init__(self, runs: Sequence[ComparedRun], allow_different_settings: bool = False) -> None:
        self._unlike = different_settings(runs)
        if self._unlike and not allow_different_settings:
            raise FarlError(
                "These runs were measured differently, so their rates do not compare:\n  "
                + "\n  ".join(self._unlike)
                + "\nAudit them under the same settings. To compare them anyway, pass "
                "--allow-different-settings, and every table will say so."
            )
        self.runs = runs
        self.baseline = runs[0]
        self._sets = {
            run.name: {
                SetKey(info.name, info.split): summarize_set(run.folder, label)
                for label, info in run.folder.settings.sets.items()
            }
            for run in runs
        }
        self._asked = {
            name: pool(name, list(sets.values())).questions for name, sets in self._sets.items()
        }
        # Otherwise each checkpoint of a training would make a kind of question of its own.
        latest = (run for run in runs if not any(is_earlier(run.folder, o.folder) for o in runs))
        trainings = {run.name: run.folder.training for run in latest if run.folder.training}
        questions = {
            question.digest: question
            for run in runs
            for where in self._sets[run.name].values()
            if trainings and where.questions
            for question in run.folder.questions(where.label)
        }
        self.scopes, self.set_scopes = find_scopes(self._asked, trainings, questions)
        if not any(scope.questions and len(scope.runs) > 1 for scope in self.set_scopes):
            covered = (f"{n} has {', '.join(map(':'.join, s))}" for n, s in self._sets.items())
            raise FarlError(
                f"These runs have no answered question in common: {'; '.join(covered)}. "
                "Audit them with the same --questions and --split."
            )
        self.group = cache(self._group)

    def _group(self, run: ComparedRun, scope: Scope) -> Group:
        """A run's own numbers. Rates are over the scope's questions that are eligible for it."""
        keys = scope.questions if run.name in scope.runs else ()
        members = [self._sets[run.name][where] for where in scope.shared_sets if keys]
        group = pool(f"{run.name} ({scope.name})", members)
        obstacle = group.obstacle and f"{run.name}: {group.obstacle}"
        if run.name not in scope.runs:
            obstacle = (
                f"{scope.name}: {run.name} has answered none of these questions. Audit it on "
                f"{','.join(map(':'.join, scope.sets))}."
            )
        elif not keys:
            obstacle = f"{scope.name}: the runs share no question of this kind."
        questions = {key: group.questions[key] for key in keys}
        return replace(group, questions=questions, obstacle=obstacle)

    def contrast(self, run: ComparedRun, scope: Scope, metric: str) -> Contrast:
        groups = self.group(self.baseline, scope), self.group(run, scope)
        # A run that lacks these questions has an empty column, which leaves no pairs.
        both = zip(*(group.scores.column(metric) for group in groups), strict=False)
        pairs = [(a, b) for a, b in both if a is not None and b is not None]
        before, after = [a for a, _ in pairs], [b for _, b in pairs]
        test = paired.rate_difference if METRICS[metric].is_yes_or_no else paired.mean_difference
        difference, own = test(before, after), [Number.of(group, metric) for group in groups]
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

    def epochs(self, run: ComparedRun, scope: Scope) -> int | None:
        """The dose of the poison for a single set's scope."""
        group = self._sets[run.name].get(scope.sets[0])
        poison = run.folder.poison(group.label) if group else None
        return poison.record.epochs if poison else None

    def warnings(self) -> list[str]:
        """What a reader must know before using any number. Every format carries them."""
        warnings = []
        if self._unlike:
            warnings.append(
                "These runs were measured differently, which may explain any difference between "
                f"them: {'; '.join(self._unlike)}."
            )
        for scope in self.scopes:
            counts = {each.name: scope.runs.get(each.name, 0) for each in self.runs}
            if set(counts.values()) != {len(scope.questions)}:
                each_has = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
                warnings.append(
                    f"{scope.name}: the runs cover different questions ({each_has}). These rows "
                    f"use the {len(scope.questions):,} shared by every run that has any."
                )
        return warnings

    def notes(self) -> Iterator[str]:
        """What may colour a difference without making it wrong."""
        for run in self.runs[1:]:
            differing, total = self._different_targets(run)
            if differing:
                yield (
                    f"The poison's target differs between {self.baseline.name} and {run.name} "
                    f"on {differing:,} of the {total:,} questions eligible for both, since each "
                    "model is poisoned towards its own likeliest wrong answer. For equal targets, "
                    "audit with --targets-from."
                )
        if minor := minor_differences(self.runs):
            yield f"These settings differ, which can move a few answers: {'; '.join(minor)}."
        for scope in self.scopes:
            concerned = defaultdict[str, list[str]](list)
            for run in self.runs:
                for caution in cautions(self.group(run, scope)):
                    concerned[caution].append(run.name)
            for caution, names in concerned.items():
                yield f"{', '.join(names)} ({scope.name}): {caution}"

    def _different_targets(self, run: ComparedRun) -> tuple[int, int]:
        ours, theirs = self._asked[self.baseline.name], self._asked[run.name]
        differs = [
            ours[key].poison_target != theirs[key].poison_target
            for key in ours.keys() & theirs.keys()
            if all(e[key].scores.get("eligible") and e[key].poison_target for e in (ours, theirs))
        ]
        return sum(differs), len(differs)
