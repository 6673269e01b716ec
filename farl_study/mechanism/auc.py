"""Cross-validated AUC of a logistic probe on each head, for true and for shuffled labels.

The best of a thousand heads looks good by chance alone. Telling how good takes every probe again
under some twenty shuffles, and scikit-learn would fit those one at a time. Here all the folds and
shuffles of a head share each matrix product. The model is that of `LogisticRegression(C=1)`.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.model_selection import StratifiedKFold

Floats: TypeAlias = NDArray[np.float32]

FOLDS = 5
_TOLERANCE = 1e-5
_MOST_ITERATIONS = 2000


def stratified_folds(labels: Sequence[str], seed: int) -> NDArray[np.intp]:
    """The fold in which each question is held out."""
    folds = np.empty(len(labels), np.intp)
    splitter = StratifiedKFold(FOLDS, shuffle=True, random_state=seed % 2**32)
    for fold, (_, held_out) in enumerate(splitter.split(folds, labels)):
        folds[held_out] = fold
    return folds


class Prober:
    """Fixes the folds and the shuffles, so that every head meets the same ones.

    Each label needs at least `FOLDS` questions. With more than two labels, the AUC is the mean
    over one probe per label against the rest.
    """

    def __init__(self, labels: Sequence[str], seed: int, shuffles: int = 0) -> None:
        self.folds = stratified_folds(labels, seed)
        draw = np.random.default_rng(seed % 2**64)
        orders = np.tile(np.array(labels), (1 + shuffles, 1))
        for fold in range(FOLDS):
            # Within folds, so that a shuffle is stratified exactly as the true labels are.
            held_out = self.folds == fold
            orders[1:, held_out] = draw.permuted(orders[1:, held_out], axis=1)
        classes = np.unique(orders[0])
        positives = classes[1:] if len(classes) == 2 else classes
        self._labelings = len(orders)
        self._targets = (orders[:, None] == positives[:, None]).reshape(-1, len(labels))
        # One row for each fold and target: +1 or -1 on its training questions, 0 on the others.
        training = self.folds != np.arange(FOLDS)[:, None, None]
        signs = training * np.where(self._targets, 1, -1)
        self._signs = signs.reshape(-1, len(labels)).astype(np.float32)

    def auc(self, features: Floats) -> NDArray[np.float64]:
        """From questions x values: the AUC for the true labels, then for each shuffle."""
        scores = _fit(_standardized(features), self._signs).reshape(FOLDS, *self._targets.shape)
        # Fold by fold: pooled scores would compare the intercepts of different probes.
        by_fold = [
            _auc(scores[fold][:, self.folds == fold], self._targets[:, self.folds == fold])
            for fold in range(FOLDS)
        ]
        aucs: NDArray[np.float64] = np.reshape(by_fold, (FOLDS, self._labelings, -1)).mean((0, 2))
        return aucs


def _standardized(features: Floats) -> Floats:
    """Late heads are far larger than early ones, and would otherwise feel less of the penalty."""
    centred = features - features.mean(0, dtype=np.float64)
    spread = centred.std(0)
    scaled: Floats = (centred / np.where(spread > 0, spread, 1)).astype(np.float32)
    return scaled


def _fit(features: Floats, signs: Floats) -> Floats:
    """One probe for each row of `signs`, and its score for every question.

    This is Nesterov's descent with restarts. The loss curves by at most X'X / 4 + I, whatever the
    labels, so along the principal axes of X one set of step sizes serves all probes.
    """
    variances, axes = np.linalg.eigh(features.T @ features)
    design = np.column_stack([features @ axes, np.ones(len(features), np.float32)])
    penalty = np.append(np.ones_like(variances), np.float32(0))
    step = 1 / (np.append(variances.clip(0), np.float32(len(features))) / 4 + penalty)
    solved = np.zeros((len(signs), design.shape[1]), np.float32)
    rows, weights, ahead = np.arange(len(signs)), solved.copy(), solved.copy()
    age, in_training = np.zeros((len(signs), 1), np.float32), np.abs(signs)
    for _ in range(_MOST_ITERATIONS):
        errors = np.tanh(ahead / 2 @ design.T) * in_training - signs
        gradient = errors @ design / 2 + penalty * ahead
        moved = ahead - step * gradient
        overshot = (gradient * (moved - weights)).sum(1, keepdims=True) > 0
        age = np.where(overshot, 0, age + 1)
        weights, ahead = moved, moved + age / (age + 3) * (moved - weights)
        solved[rows] = weights
        going = gradient**2 @ step > _TOLERANCE
        if not going.any():
            break
        if not going.all():
            rows, weights, ahead, age, signs, in_training = (
                each[going] for each in (rows, weights, ahead, age, signs, in_training)
            )
    # Without the intercept, which shifts no rank and would round small differences away.
    scores: Floats = solved[:, :-1] @ design[:, :-1].T
    return scores


def _auc(scores: Floats, positive: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Row by row, as the Mann-Whitney statistic."""
    hits, misses = positive.sum(1), (~positive).sum(1)
    rank_sums = (rankdata(scores, axis=1) * positive).sum(1, dtype=np.float64)
    aucs: NDArray[np.float64] = (rank_sums - hits * (hits + 1) / 2) / (hits * misses)
    return aucs
