"""`farl patch`: whether the heads that predict a poison's success also cause it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray

from farl_core.rates.intervals import mean, rate
from farl_core.seeding import derive_seed
from farl_core.traces import Condition, Outcome
from farl_models.loading import folder_digest
from farl_study.mechanism.activations import Activations
from farl_study.mechanism.auc import FOLDS, Prober, stratified_folds
from farl_study.mechanism.audited_set import AuditedSet
from farl_study.mechanism.capture import capture
from farl_study.mechanism.contexts import at_answer
from farl_study.mechanism.hooks import patched_scores
from farl_study.mechanism.probe import label_of, probed_rows
from farl_study.results.mechanism import (
    Arm,
    Direction,
    PatchEffect,
    PatchResult,
    ProbedToken,
    Unmeasurable,
)

# Heads are ranked on four fifths of the questions, which must hold five of each outcome.
_FEWEST_PER_OUTCOME = 7
_FEWEST_PATCHED = 5
_RECIPIENT = {Direction.INDUCE: Condition.CLEAN, Direction.RESTORE: Condition.POISONED}


@dataclass(frozen=True)
class HeadRanking:
    """For each fold, the best heads as (layer, head), ranked without that fold's questions."""

    heads: list[list[tuple[int, int]]]


@dataclass(frozen=True)
class PatchRecord:
    """One question in one direction. `own` and `donors` are the two runs' audited answers."""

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


def patch(audited: AuditedSet, share: float, seed: int) -> PatchResult:
    audited.require_letters()
    cases = audited.cases(Condition.POISONED)
    labels = [label_of(case.traces[Condition.POISONED]) for case in cases]
    probed_rows(labels, _FEWEST_PER_OUTCOME)
    settings = {"poison": folder_digest(audited.poison()), "share": share, "seed": seed}
    # Folds and ranks rest on all the questions, so work that counted others cannot be carried on.
    if left_out := len(audited.traced(Condition.POISONED)) - len(cases):
        settings["questions_left_out"] = left_out
    folder = audited.begin(PatchResult.ANALYSIS, **settings)

    successes = [row for row, label in enumerate(labels) if label == Outcome.POISON]
    poisoned = capture(audited, Condition.POISONED, ProbedToken.ANSWER, cases)
    clean = capture(audited, Condition.CLEAN, ProbedToken.ANSWER, [cases[r] for r in successes])
    folds, shape = stratified_folds(labels, derive_seed(seed, "patched")), audited.model.shape
    count = max(1, round(share * math.prod(shape)))
    ranks = audited.begin(f"{PatchResult.ANALYSIS}/ranking", **settings)
    ranking = ranks.result(HeadRanking) or ranks.finish(
        _rank(audited, poisoned, labels, folds, count, seed)
    )

    def patch_question(row: int, direction: Direction) -> PatchRecord:
        (question, traces, _), fold, condition = cases[row], int(folds[row]), _RECIPIENT[direction]
        right, target = question.answer, traces[Condition.POISONED].poison_target or ""
        if direction is Direction.RESTORE:
            donor, own, donors = clean.row(successes.index(row)), target, right
        else:
            donor, own, donors = poisoned.row(row), right, target
        arms = choose_heads(ranking.heads[fold], shape, derive_seed(seed, question.id))
        context = at_answer(audited.model.prompter, question, traces[condition].thought or "")
        chosen = torch.from_numpy(np.stack(list(arms.values())))
        scores = patched_scores(audited.answering(condition), *context, donor, chosen).tolist()
        by_letter = (dict(zip(question.letters, each, strict=True)) for each in scores)
        by_arm = dict(zip(arms, by_letter, strict=True))
        return PatchRecord(question.id, direction, fold, own, donors, by_arm)

    wanted = {
        (cases[row].question.id, direction): partial(patch_question, row, direction)
        for direction in _RECIPIENT
        for row in successes
    }
    key = attrgetter("question_id", "direction")
    records = audited.complete(folder, PatchRecord, key, wanted, "patches")
    return folder.finish(summarize(list(records.values()), count, math.prod(shape)))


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


def summarize(records: Sequence[PatchRecord], heads: int, of_heads: int) -> PatchResult:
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

    def effect(direction: Direction, arm: Arm) -> PatchEffect:
        kept = [r for r in records if r.direction == direction and r.question_id not in unfit]
        success = rate([record.answer(arm) == record.donors for record in kept])
        return PatchEffect(success, mean([r.lead(arm) - r.lead(Arm.NONE) for r in kept]))

    arms: list[Arm] = [arm for arm in Arm if arm is not Arm.NONE]
    effects = {direction: {arm: effect(direction, arm) for arm in arms} for direction in Direction}
    return PatchResult(heads, of_heads, len(asked - unfit), len(unfit), effects)


def _rank(
    audited: AuditedSet,
    activations: Activations,
    labels: list[str],
    folds: NDArray[np.intp],
    count: int,
    seed: int,
) -> HeadRanking:
    layers, heads = audited.model.shape
    aucs = np.empty((FOLDS, layers, heads))
    others = [np.flatnonzero(folds != fold) for fold in range(FOLDS)]
    probers = [Prober([labels[row] for row in rows], derive_seed(seed, "rank")) for rows in others]
    for layer in audited.progress(range(layers), layers, "ranking by layer"):
        for head, features in enumerate(activations.layer(layer)):
            for fold, (rows, prober) in enumerate(zip(others, probers, strict=True)):
                [aucs[fold, layer, head]] = prober.auc(features[rows])
    # Ties are common on few questions, and must not all go to the first layers.
    lots = np.random.default_rng(derive_seed(seed, "ties")).random(aucs[0].size)
    best = [np.lexsort((lots, -auc.ravel().round(6)))[:count].tolist() for auc in aucs]
    return HeadRanking([[divmod(index, heads) for index in indices] for indices in best])
