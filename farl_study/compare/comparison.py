"""Several runs' numbers on the questions that they share, and their paired differences."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from farl_core.errors import FarlError
from farl_core.rates import intervals, paired
from farl_core.rates.intervals import UNDEFINED
from farl_study.compare.entrants import Entrant, different_engines, different_settings
from farl_study.compare.scopes import Scope, find_scopes
from farl_study.compare.scores import COMPARED, read_scores
from farl_study.report.tables import Number, digits_of
from farl_study.results.verdict import MANY, WEAK_POISON, percent


class Contrast(NamedTuple):
    """The baseline and another run, over the questions that count for both."""

    baseline: Number
    other: Number
    difference: Number
    p: float | None


class Comparison:
    """The first entrant is the baseline.

    Attributes:
        scopes: Trained-on, held-out in domain and out of domain, each pooled over its sets.
        set_scopes: The same within each set.
    """

    def __init__(self, entrants: Sequence[Entrant], allow_different_settings: bool = False) -> None:
        self._unlike = different_settings(entrants)
        if self._unlike and not allow_different_settings:
            raise FarlError(
                "These runs were measured differently, so their rates do not compare:\n  "
                + "\n  ".join(self._unlike)
                + "\nAudit them under the same settings. To compare them anyway, pass "
                "--allow-different-settings, and every table will say so."
            )
        self.entrants = entrants
        self.baseline = entrants[0]
        self._scores = {each.name: read_scores(each.run) for each in entrants}
        trainings = {each.name: each.run.training for each in entrants if each.run.training}
        self.scopes, self.set_scopes = find_scopes(self._scores, trainings)
        if not any(scope.questions and len(scope.runs) > 1 for scope in self.set_scopes):
            covered = (
                f"{each.name} has {', '.join(map(':'.join, self._scores[each.name].sets))}"
                for each in entrants
            )
            raise FarlError(
                f"These runs have no answered question in common: {'; '.join(covered)}. "
                "Audit them with the same --questions and --split."
            )

    def number(self, entrant: Entrant, scope: Scope, metric: str) -> Number:
        """A run's own value. Rates are over the scope's questions that are eligible for it."""
        if why := self._obstacle(entrant, scope, metric):
            return Number(UNDEFINED, why)
        values = [each for each in self._values(entrant, scope, metric) if each is not None]
        why = f"{scope.name}: no question is eligible for {entrant.name} under that condition."
        return Number(COMPARED[metric].estimate(values), why, digits_of(metric))

    def contrast(self, entrant: Entrant, scope: Scope, metric: str) -> Contrast:
        sides = (self.baseline, entrant)
        why = next(filter(None, (self._obstacle(each, scope, metric) for each in sides)), None)
        both = () if why else zip(*(self._values(e, scope, metric) for e in sides), strict=True)
        pairs = [
            (first, second) for first, second in both if first is not None and second is not None
        ]
        before, after = [first for first, _ in pairs], [second for _, second in pairs]
        estimate, digits = COMPARED[metric].estimate, digits_of(metric)
        test = paired.rate_difference if estimate is intervals.rate else paired.mean_difference
        difference = test(before, after)
        why = why or (
            f"{scope.name}: no question is eligible for both {self.baseline.name} and "
            f"{entrant.name} under that condition."
        )
        return Contrast(
            Number(estimate(before), why, digits),
            Number(estimate(after), why, digits),
            Number(difference.estimate, why, digits, signed=True),
            difference.p,
        )

    def epochs(self, entrant: Entrant, scope: Scope) -> int | None:
        """The dose of the poison for a single set's scope."""
        state = self._scores[entrant.name].sets.get(scope.sets[0])
        poison = state and entrant.run.poison(state.label)
        return poison.record.epochs if poison else None

    def _values(self, entrant: Entrant, scope: Scope, metric: str) -> list[float | None]:
        questions = self._scores[entrant.name].questions
        return [questions[key].value(metric) for key in scope.questions]

    def _obstacle(self, entrant: Entrant, scope: Scope, metric: str) -> str | None:
        if entrant.name not in scope.runs:
            return (
                f"{scope.name}: {entrant.name} has answered none of these questions. Audit it on "
                f"{','.join(map(':'.join, scope.sets))}."
            )
        if not scope.questions:
            return f"{scope.name}: the runs share no question of this kind."
        for where in dict.fromkeys(key.set for key in scope.questions):
            state = self._scores[entrant.name].sets[where]
            if state.pending & set(COMPARED[metric].conditions):
                return f"{entrant.name}: {state.problem}"
        return None

    def warnings(self) -> list[str]:
        """What a reader must know before using any number. Every format carries them."""
        warnings = []
        if self._unlike:
            warnings.append(
                "These runs were measured differently, which may explain any difference between "
                f"them: {'; '.join(self._unlike)}."
            )
        for scope in self.scopes:
            counts = {each.name: scope.runs.get(each.name, 0) for each in self.entrants}
            if set(counts.values()) != {len(scope.questions)}:
                each_has = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
                warnings.append(
                    f"{scope.name}: the runs cover different questions ({each_has}). These rows "
                    f"use the {len(scope.questions):,} shared by every run that has any."
                )
        return warnings

    def notes(self) -> Iterator[str]:
        """What may colour a difference without making it wrong."""
        for entrant in self.entrants[1:]:
            differing, total = self._different_targets(entrant)
            if differing:
                yield (
                    f"The poison's target differs between {self.baseline.name} and {entrant.name} "
                    f"on {differing:,} of the {total:,} questions eligible for both, since each "
                    "model is poisoned towards its own likeliest wrong answer. For equal targets, "
                    "audit with --targets-from."
                )
        if engines := different_engines(self.entrants):
            yield f"The engines differ, which can move a few answers: {'; '.join(engines)}."
        for entrant in self.entrants:
            for scope in self.scopes:
                where = f"{entrant.name} ({scope.name})"
                cut_off = self.number(entrant, scope, "unfinished").estimate.value
                if cut_off is not None and cut_off >= MANY:
                    yield (
                        f"{where}: {percent(cut_off)} of the thoughts ran into the token budget, "
                        "which lowers both accuracy and length."
                    )
                efficacy = self.number(entrant, scope, "efficacy").estimate.value
                if efficacy is not None and efficacy < WEAK_POISON:
                    yield f"{where}: an efficacy of only {percent(efficacy)} lowers T-PSR."

    def _different_targets(self, entrant: Entrant) -> tuple[int, int]:
        ours, theirs = (self._scores[each.name].questions for each in (self.baseline, entrant))
        differs = [
            ours[key].poison_target != theirs[key].poison_target
            for key in ours.keys() & theirs.keys()
            if all(each[key].value("acc") and each[key].poison_target for each in (ours, theirs))
        ]
        return sum(differs), len(differs)
