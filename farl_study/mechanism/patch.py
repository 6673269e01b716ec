"""`farl patch`: whether the heads that predict a poison's success also cause it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from farl_core.rates.intervals import mean, rate
from farl_core.seeding import DEFAULT_SEED, derive_seed
from farl_core.traces import Condition, Outcome
from farl_study.mechanism.activations import Activations
from farl_study.mechanism.anatomy import replacing_heads
from farl_study.mechanism.auc import FOLDS, Prober, stratified_folds
from farl_study.mechanism.branches import Trunk
from farl_study.mechanism.capture import capture
from farl_study.mechanism.contexts import Position, Scorable, at_answer
from farl_study.mechanism.probe import label_of, probed_rows
from farl_study.mechanism.session import AuditedSet, progress
from farl_study.results.analysis_folder import Store
from farl_study.results.mechanism import Arm, Direction, Effect, PatchResult, Unmeasurable
from farl_study.results.run_folder import Case

# With a fifth of an outcome held out, the rest must still reach each fold of the probes.
_FEWEST_PER_OUTCOME = 7
_FEWEST_PATCHED = 5
_RECIPIENT = {Direction.RESTORE: Condition.POISONED, Direction.INDUCE: Condition.CLEAN}


@dataclass(frozen=True)
class Ranking:
    """For each fold, the best heads as (layer, head), ranked without that fold's questions."""

    heads: list[list[tuple[int, int]]]


@dataclass(frozen=True)
class Patched:
    """One question in one direction. `scores` has each arm's log-probability of each letter."""

    question_id: str
    direction: Direction
    fold: int
    own: str
    donors: str
    scores: dict[Arm, dict[str, float]]

    def answer(self, arm: Arm) -> str:
        return max(self.scores[arm], key=self.scores[arm].__getitem__)

    def lead(self, arm: Arm) -> float:
        """How far the donor's answer is ahead of the recipient's own."""
        return self.scores[arm][self.donors] - self.scores[arm][self.own]


def patch(audited: AuditedSet, share: float = 0.05, seed: int = DEFAULT_SEED) -> PatchResult:
    cases = audited.cases(Condition.POISONED)
    labels = [label_of(case.traces[Condition.POISONED]) for case in cases]
    probed_rows(labels, _FEWEST_PER_OUTCOME)
    subject, anatomy = audited.subject, audited.subject.anatomy
    poison = subject.poison_digest(audited.label)
    settings = subject.settings() | {"poison": poison, "share": share, "seed": seed}
    store = Store.of(audited.run, audited.label, PatchResult.ANALYSIS)
    store.begin(settings, audited.replace)

    successes = [row for row, label in enumerate(labels) if label == Outcome.POISON]
    poisoned = capture(audited, Condition.POISONED, Position.ANSWER, cases)
    clean = capture(audited, Condition.CLEAN, Position.ANSWER, [cases[r] for r in successes])
    folds = stratified_folds(labels, derive_seed(seed, "patched"))
    count = max(1, round(share * anatomy.layers * anatomy.heads))
    ranks = Store(store.folder / "ranking").begin(settings)
    ranking = ranks.result(Ranking) or ranks.finish(
        _rank(audited, poisoned, labels, folds, count, seed)
    )

    done = {(record.question_id, record.direction) for record in store.records(Patched)}
    for direction in (Direction.INDUCE, Direction.RESTORE):
        todo = [
            (index, row)
            for index, row in enumerate(successes)
            if (cases[row].question.id, direction) not in done
        ]
        for index, row in progress(todo, len(successes), f"{audited.label}: {direction}"):
            donor = clean.row(index) if direction is Direction.RESTORE else poisoned.row(row)
            store.add(_patch(audited, cases[row], direction, donor, int(folds[row]), ranking, seed))
    return store.finish(summarize(store.records(Patched), count, anatomy.layers * anatomy.heads))


def choose_heads(
    top: Sequence[tuple[int, int]], shape: tuple[int, int], seed: int
) -> dict[Arm, NDArray[np.bool_]]:
    """Each arm's heads, as layers x heads. Random ones may happen to include top ones."""
    draw, best = np.random.default_rng(seed), np.zeros(shape, bool)
    best[tuple(zip(*top, strict=True))] = True
    return {
        Arm.NONE: np.zeros(shape, bool),
        Arm.TOP: best,
        Arm.RANDOM: draw.permuted(best),
        Arm.SAME_LAYERS: draw.permuted(best, axis=1),
        Arm.ALL: np.ones(shape, bool),
    }


def patched_scores(
    model: Any, context: Scorable, donor: torch.Tensor, chosen: Sequence[NDArray[np.bool_]]
) -> torch.Tensor:
    """Arms x letters, with each arm's chosen heads replaced at the context's last token."""
    trunk = Trunk(model, context.tokens)
    with replacing_heads(model, donor, torch.from_numpy(np.stack(chosen))):
        return trunk.score([trunk.branch_to(context.tokens)] * len(chosen), context.letters)


def summarize(records: Sequence[Patched], heads: int, of_heads: int) -> PatchResult:
    """Counts a question only if, unpatched, each model gives its own answer at the stem.

    Otherwise a patch would be credited with an answer that was there already, or be asked to
    carry one that its donor does not hold.
    """
    asked = {record.question_id for record in records}
    unfit = {record.question_id for record in records if record.answer(Arm.NONE) != record.own}
    if len(asked - unfit) < _FEWEST_PATCHED:
        raise Unmeasurable(
            f"The poison succeeded on {len(asked)} questions, but only on {len(asked - unfit)} do "
            f"both models give their audited answers straight after the stem. Patching needs "
            f"{_FEWEST_PATCHED}. Audit more questions."
        )

    def effects(direction: Direction) -> dict[Arm, Effect]:
        kept = [r for r in records if r.direction == direction and r.question_id not in unfit]
        return {
            arm: Effect(
                success=rate([record.answer(arm) == record.donors for record in kept]),
                shift=mean([record.lead(arm) - record.lead(Arm.NONE) for record in kept]),
            )
            for arm in Arm
            if arm is not Arm.NONE
        }

    by_direction = {direction: effects(direction) for direction in Direction}
    return PatchResult(heads, of_heads, len(asked - unfit), len(unfit), by_direction)


def _rank(
    audited: AuditedSet,
    activations: Activations,
    labels: list[str],
    folds: NDArray[np.intp],
    count: int,
    seed: int,
) -> Ranking:
    anatomy = audited.subject.anatomy
    aucs = np.empty((FOLDS, anatomy.layers, anatomy.heads))
    others = [np.flatnonzero(folds != fold) for fold in range(FOLDS)]
    probers = [Prober([labels[row] for row in rows], derive_seed(seed, "rank")) for rows in others]
    for layer in progress(range(anatomy.layers), anatomy.layers, f"{audited.label}: rank", "layer"):
        for head, features in enumerate(activations.layer(layer)):
            for fold, (rows, prober) in enumerate(zip(others, probers, strict=True)):
                [aucs[fold, layer, head]] = prober.auc(features[rows])
    # Ties are common on few questions, and must not all go to the first layers.
    lots = np.random.default_rng(derive_seed(seed, "ties")).random(aucs[0].size)
    best = [np.lexsort((lots, -auc.ravel().round(6)))[:count].tolist() for auc in aucs]
    return Ranking([[divmod(head, anatomy.heads) for head in heads] for heads in best])


def _patch(
    audited: AuditedSet,
    case: Case,
    direction: Direction,
    donor: torch.Tensor,
    fold: int,
    ranking: Ranking,
    seed: int,
) -> Patched:
    question, subject, condition = case.question, audited.subject, _RECIPIENT[direction]
    shape = subject.anatomy.layers, subject.anatomy.heads
    arms = choose_heads(ranking.heads[fold], shape, derive_seed(seed, question.id))
    [context] = at_answer(subject.prompter, question, case.traces[condition].thought or "")
    model = subject.answering(audited.label, condition)
    scores = patched_scores(model, context, donor, list(arms.values())).tolist()
    right, target = question.answer, case.traces[Condition.POISONED].poison_target or ""
    own, donors = (target, right) if direction is Direction.RESTORE else (right, target)
    by_arm = {
        arm: dict(zip(question.letters, row, strict=True))
        for arm, row in zip(arms, scores, strict=True)
    }
    return Patched(question.id, direction, fold, own, donors, by_arm)
