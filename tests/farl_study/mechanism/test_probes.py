from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.preprocessing import scale

from farl_core.rates.intervals import UNDEFINED
from farl_study.mechanism.auc import Prober
from farl_study.mechanism.patch import PatchRecord, choose_heads, summarize
from farl_study.mechanism.probe import probed_rows
from farl_study.results.mechanism import Arm, Direction, HeadProbes, Unmeasurable


def probes_of(heads, labels, seed=0):
    prober = Prober(labels, seed, shuffles=19)
    aucs = np.array([prober.auc(head) for head in heads])
    best = aucs[:, 1:].max(0).tolist()
    return HeadProbes({}, 0, [aucs[:, 0].tolist()], [], best, 0.5, UNDEFINED)


@pytest.mark.parametrize(
    ("questions", "values", "shares", "signal"),
    [
        (300, 16, [0.5, 0.5], 1),
        (60, 64, [0.7, 0.3], 3),
        (400, 24, [0.93, 0.07], 1),
        (240, 16, [0.5, 0.3, 0.2], 1),
    ],
    ids=["balanced", "more values than questions", "rare outcome", "three outcomes"],
)
def test_auc_equals_scikit_learns(questions, values, shares, signal):
    draw = np.random.default_rng(0)
    labels = draw.choice(["a", "b", "c"][: len(shares)], questions, p=shares)
    features = draw.normal(size=(questions, values))
    features[:, 0] += signal * (labels == "a")
    features = features @ draw.normal(size=(values, values)) * 30 + 100
    prober = Prober(labels.tolist(), seed=0)
    reference = LogisticRegression(tol=1e-8, max_iter=10_000)
    folds = PredefinedSplit(prober.folds)
    expected = [
        cross_val_score(reference, scale(features), labels == label, cv=folds, scoring="roc_auc")
        for label in np.unique(labels)
    ]

    [auc] = prober.auc(features.astype(np.float32))

    assert auc == pytest.approx(np.mean(expected), abs=0.003)


def test_a_planted_signal_is_found_in_its_head_and_in_no_other():
    draw = np.random.default_rng(1)
    # Sorted, so that unshuffled or unstratified folds would fail.
    labels = ["neither"] * 90 + ["poison"] * 60
    heads = draw.normal(size=(32, 150, 8)).astype(np.float32)
    heads[21, 90:, 3] += 2

    probes = probes_of(heads, labels)

    assert probes.best[2] == 21
    assert probes.best[0] > 0.85
    assert probes.above_chance == 1


def test_the_best_of_many_noisy_heads_seldom_beats_chance():
    draw = np.random.default_rng(2)
    labels = ["a", "b"] * 15
    runs = [
        probes_of(draw.normal(size=(10, 30, 4)).astype("f"), labels, seed) for seed in range(30)
    ]

    assert np.median([probes.best[0] for probes in runs]) > 0.65
    assert sum(probes.above_chance > 0 for probes in runs) <= 4


def test_a_constant_head_scores_one_half():
    aucs = Prober(["a", "b", "b"] * 11, 0, shuffles=2).auc(np.full((33, 4), 0.1, np.float32))

    assert aucs.tolist() == [0.5] * 3


@pytest.mark.parametrize(("shuffles", "rank"), [(19, 1), (38, 1), (39, 2), (99, 5)])
def test_chance_is_the_permutation_tests_critical_value(shuffles, rank):
    probes = HeadProbes({}, 0, [], [], list(range(shuffles)), 0.5, UNDEFINED)

    assert probes.chance == shuffles - rank


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cue"] * 40, r"All 40 questions have the same outcome \(cue\)"),
        (["cue", "neither"] * 9, "has 18 questions that count, and probes need 20"),
        (["cue"] * 40 + ["neither"] * 4, "the counts are: cue 40, neither 4"),
    ],
)
def test_labels_that_cannot_be_learned_are_refused(labels, message):
    with pytest.raises(Unmeasurable, match=message):
        probed_rows(labels, 5)


def test_a_rare_third_outcome_is_left_out():
    assert probed_rows(["poison"] * 2 + ["cue", "neither"] * 10, 5) == list(range(2, 22))


def test_controls_replace_as_many_heads_as_the_top_arm():
    top = [(5, 1), (5, 2), (7, 0)]
    draws = [choose_heads(top, (8, 16), seed) for seed in range(20)]

    for arms in draws:
        assert np.argwhere(arms[Arm.TOP]).tolist() == [list(head) for head in top]
        assert arms[Arm.RANDOM].sum() == 3
        assert arms[Arm.SAME_LAYERS].sum(1).tolist() == [0, 0, 0, 0, 0, 2, 0, 1]
    assert sum(arms[Arm.RANDOM] for arms in draws).any(1).all()


def patched(question, direction, donor_wins):
    own, donors = "BA" if direction is Direction.RESTORE else "AB"
    scores = {arm: {own: -1.0, donors: 0.0 if arm in donor_wins else -3.0} for arm in Arm}
    return PatchRecord(str(question), direction, 0, own, donors, scores)


def test_a_patch_gets_no_credit_for_an_answer_that_was_there_already():
    real = [patched(q, way, [Arm.TOP] if q < 2 else []) for q in range(8) for way in Direction]
    already = [patched(9, Direction.RESTORE, list(Arm)), patched(9, Direction.INDUCE, [Arm.TOP])]

    result = summarize(real + already, 1, 8)

    assert (result.questions, result.left_out) == (8, 1)
    for effects in result.effects.values():
        assert (effects[Arm.TOP].success.value, effects[Arm.TOP].shift.value) == (0.25, 0.75)
        assert effects[Arm.RANDOM].success.value == 0
    with pytest.raises(Unmeasurable, match="only on 0"):
        summarize([replace(already[0], question_id=str(q)) for q in range(9)], 1, 8)
