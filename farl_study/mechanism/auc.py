"""Cross-validated AUC of a logistic probe on each head, for true and for shuffled labels.

Measuring chance takes every probe again under some twenty shuffles, which scikit-learn would fit
one at a time. Here they share each matrix product. The model is `LogisticRegression(C=1)`.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.model_selection import StratifiedKFold

from farl_study.results.mechanism import Unmeasurable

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

    Each label needs `FOLDS` questions. Three labels get one probe each, against the rest.
    A head shows which block's adapter is loaded, and adapters differ in how often they succeed.
    Questions are therefore centred, shuffled and compared only within their own block.
    """

    def __init__(
        self, labels: Sequence[str], blocks: Sequence[str], seed: int, shuffles: int = 0
    ) -> None:
        self.folds = stratified_folds(labels, seed)
        names, block = np.unique(blocks, return_inverse=True)
        self._blocks = [np.flatnonzero(block == each) for each in range(len(names))]
        self._cells = self.folds * len(names) + block
        draw = np.random.default_rng(seed % 2**64)
        orders = np.tile(np.array(labels), (1 + shuffles, 1))
        for cell in np.unique(self._cells):
            within = self._cells == cell
            orders[1:, within] = draw.permuted(orders[1:, within], axis=1)
        classes = np.unique(orders[0])
        positives = classes[1:] if len(classes) == 2 else classes
        self._targets = orders[:, None] == positives[:, None]
        self._held_out = self.folds == np.arange(FOLDS)[:, None, None, None]
        # One row for each fold and target: +1 or -1 on its training questions, 0 on the others.
        signs = ~self._held_out * np.where(self._targets, 1, -1)
        self._signs = signs.reshape(-1, len(labels)).astype(np.float32)
        self._pairs = self._net_wins(self._targets)
        if not self._pairs.any():
            raise Unmeasurable("No fold has two outcomes of one block. Audit with larger blocks.")

    def auc(self, features: Floats) -> NDArray[np.float64]:
        """From questions x values: the AUC for the true labels, then for each shuffle."""
        scores = _fit(self._standardized(features), self._signs)
        held_out = (scores.reshape(FOLDS, *self._targets.shape) * self._held_out).sum(0)
        by_fold = (1 + self._net_wins(held_out) / self._pairs.clip(1)) / 2
        return np.asarray(by_fold.mean((0, 2), where=self._pairs > 0))

    def _net_wins(self, scores: NDArray[np.generic]) -> NDArray[np.float64]:
        """Folds x labelings x targets: the pairs that `scores` order rightly, less those wrongly.

        A pair is a positive and a negative of one cell, which is one block within one fold.
        """
        by_cell_then_score = self._cells * len(self._cells) + rankdata(scores, axis=-1)
        above_middle = rankdata(by_cell_then_score, axis=-1) - rankdata(self._cells)
        return np.asarray(2 * (above_middle * self._targets * self._held_out).sum(-1))

    def _standardized(self, features: Floats) -> Floats:
        """Late heads are far larger than early ones, and would otherwise be penalised less."""
        centred = features.astype(np.float64)
        for rows in self._blocks:
            centred[rows] -= centred[rows].mean(0)
        spread = centred.std(0)
        return np.asarray(centred / np.where(spread > 0, spread, 1), np.float32)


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
