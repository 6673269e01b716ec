"""`farl patch`: whether the heads that predict a poison's success also cause it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from farl_core.rates.intervals import mean, rate
from farl_core.runs.folder import Case
from farl_core.seeding import derive_seed
from farl_core.traces import Condition, Outcome
from farl_study.mechanism.auc import FOLDS, Floats, Prober, stratified_folds
from farl_study.mechanism.audited import AuditedSet, at_answer, blocks_of, digest, over_blocks
from farl_study.mechanism.probe import capture, head_aucs, labels_of, probed_cases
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


@dataclass(frozen=True)
class PatchRecord:
    """One question in one direction.

    `own` and `donors` are the audited answers of the patched model and of the donor. `top` are the
    top heads as (layer, head), and `inputs` is a hash of those and of both models' activations.
    """

    question_id: str
    direction: Direction
    own: str
    donors: str
    scores: dict[Arm, dict[str, float]]
    top: Sequence[tuple[int, int]] = ()
    block: str = ""
    inputs: str | None = None

    def answer(self, arm: Arm) -> str:
        return max(self.scores[arm], key=self.scores[arm].__getitem__)

    def lead(self, arm: Arm) -> float:
        """How far the donor's answer is ahead of the recipient's own."""
        return self.scores[arm][self.donors] - self.scores[arm][self.own]


def patch(audited: AuditedSet, share: float, seed: int) -> PatchResult:
    cases, shape = audited.cases(Condition.POISONED), audited.model.shape
    probed_cases(cases, Condition.POISONED, _FEWEST_PER_OUTCOME)
    folder = audited.begin(PatchResult.ANALYSIS, share=share, seed=seed)
    count, blocks = max(1, round(share * math.prod(shape))), blocks_of(cases, Condition.POISONED)
    poisoned = capture(audited, Condition.POISONED, ProbedToken.ANSWER, cases)
    top = _top_heads(audited, cases, poisoned, count, seed)

    def patch_question(row: int, direction: Direction, donor: Path, inputs: str) -> PatchRecord:
        (question, traces, *_), condition = cases[row], Condition.CLEAN
        own, donors = question.answer, traces[Condition.POISONED].poison_target or ""
        if direction is Direction.RESTORE:
            condition, own, donors = Condition.POISONED, donors, own
        arms = choose_heads(top[row], shape, derive_seed(seed, question.id))
        context = at_answer(audited.model.prompter, question, traces[condition].thought or "")
        heads, chosen = load_file(donor)["heads"], torch.from_numpy(np.stack(list(arms.values())))
        scores = audited.answering(cases[row], condition).patched_scores(*context, heads, chosen)
        by_letter = (dict(zip(question.letters, each, strict=True)) for each in scores.tolist())
        arm = dict(zip(arms, by_letter, strict=True))
        return PatchRecord(question.id, direction, own, donors, arm, top[row], blocks[row], inputs)

    labels = labels_of(cases, Condition.POISONED)
    successes = [row for row, label in enumerate(labels) if label == Outcome.POISON]
    clean = capture(audited, Condition.CLEAN, ProbedToken.ANSWER, [cases[row] for row in successes])
    wanted = {}
    for direction in Direction:
        for row, clean_file in zip(successes, clean, strict=True):
            inputs = digest(direction, clean_file.name, poisoned[row].name, top[row])
            donor = clean_file if direction is Direction.RESTORE else poisoned[row]
            wanted[inputs] = partial(patch_question, row, direction, donor, inputs)
    done = audited.complete(folder, PatchRecord, attrgetter("inputs"), wanted, "patches")
    return folder.finish(summarize([done[each] for each in wanted], count, math.prod(shape)))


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
    left_out = {record.question_id for record in records if record.answer(Arm.NONE) != record.own}
    if len(asked - left_out) < _FEWEST_PATCHED:
        raise Unmeasurable(
            f"The poison succeeded on {len(asked)} questions, but only on {len(asked - left_out)} "
            "do both models give their audited answers straight after the stem. Patching needs "
            f"{_FEWEST_PATCHED}. Audit more questions."
        )

    def effect(direction: Direction, arm: Arm) -> PatchEffect:
        kept = [r for r in records if r.direction == direction and r.question_id not in left_out]
        in_blocks = [record.block for record in kept]
        success = over_blocks(rate, [r.answer(arm) == r.donors for r in kept], in_blocks)
        shift = over_blocks(mean, [r.lead(arm) - r.lead(Arm.NONE) for r in kept], in_blocks)
        return PatchEffect(success, shift)

    arms: list[Arm] = [arm for arm in Arm if arm is not Arm.NONE]
    effects = {direction: {arm: effect(direction, arm) for arm in arms} for direction in Direction}
    return PatchResult(heads, of_heads, len(asked - left_out), len(left_out), effects)


def _top_heads(
    audited: AuditedSet, cases: Sequence[Case], files: Sequence[Path], count: int, seed: int
) -> list[list[tuple[int, int]]]:
    """For each case, the best heads as (layer, head), ranked without the questions of its fold."""
    labels = labels_of(cases, Condition.POISONED)
    folds = stratified_folds(labels, derive_seed(seed, "patched"))
    outcomes, blocks = np.array([labels, blocks_of(cases, Condition.POISONED)])
    others = [folds != fold for fold in range(FOLDS)]
    probers = [Prober(outcomes[rows], blocks[rows], derive_seed(seed, "rank")) for rows in others]

    def by_fold(head: Floats) -> list[float]:
        return [prober.auc(head[rows])[0] for rows, prober in zip(others, probers, strict=True)]

    folder = audited.begin(f"{PatchResult.ANALYSIS}/ranking", seed=seed)
    aucs = head_aucs(audited, folder, Condition.POISONED, files, labels, by_fold).reshape(-1, FOLDS)
    # Ties are common on few questions, and must not all go to the first layers.
    lots = np.random.default_rng(derive_seed(seed, "ties")).random(len(aucs))
    best = [sorted(np.lexsort((lots, -auc))[:count].tolist()) for auc in aucs.T]
    return [[divmod(index, audited.model.shape[1]) for index in best[fold]] for fold in folds]
