from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.preprocessing import scale

from farl_core.rates.intervals import UNDEFINED
from farl_core.runs.folder import Case
from farl_core.traces import Outcome, Trace
from farl_study.mechanism.auc import Prober
from farl_study.mechanism.heads import PatchRecord, choose_heads, probed_cases, summarize
from farl_study.results.mechanism import Arm, Direction, HeadProbes, Unmeasurable


def probes_of(heads, labels, seed=0, blocks=None):
    prober = Prober(labels, blocks or [""] * len(labels), seed, shuffles=19)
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
    prober = Prober(labels.tolist(), [""] * questions, seed=0)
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


def test_recognising_a_blocks_adapter_predicts_nothing():
    draw = np.random.default_rng(3)
    block = np.arange(192) // 32
    labels = np.where(draw.random(192) < np.where(block % 2, 0.85, 0.15), "poison", "neither")
    adapters = draw.normal(size=(6, 8))[block].astype("f")
    noise = draw.normal(size=(192, 8)).astype("f")
    heads = [adapters, adapters + noise / 10, 20 * adapters + noise + (labels == "poison")[:, None]]

    [blind] = probes_of(np.float32(heads), labels).auc
    probes = probes_of(np.float32(heads), labels, blocks=list(map(str, block)))

    assert min(blind[:2]) > 0.75
    assert probes.auc[0][0] == 0.5
    assert (probes.above_chance, probes.best[2]) == (1, 2)
    assert probes.best[0] > 0.9


def test_only_pairs_within_a_block_and_a_fold_count():
    draw = np.random.default_rng(4)
    blocks, positive = draw.choice(list("abcd"), 150), draw.random(150) < 0.3
    # Any probe on this one value ranks by it, ties included.
    values = (draw.normal(size=150) + positive + 5 * (blocks == "a")).round()
    prober, by_fold = Prober(positive.astype(str), blocks, seed=0), []
    for fold in range(5):
        cells = [(prober.folds == fold) & (blocks == block) for block in "abcd"]
        pairs = [(cell, positive[cell].sum() * (~positive[cell]).sum()) for cell in cells]
        wins = sum(n * roc_auc_score(positive[cell], values[cell]) for cell, n in pairs if n)
        by_fold.append(wins / sum(n for _, n in pairs))

    assert prober.auc(np.float32(values[:, None])) == pytest.approx([np.mean(by_fold)])
    with pytest.raises(Unmeasurable, match="larger blocks"):
        Prober(positive.astype(str), np.arange(150).astype(str), seed=0)


def test_a_constant_head_scores_one_half():
    aucs = Prober(["a", "b", "b"] * 11, [""] * 33, 0, shuffles=2).auc(
        np.full((33, 4), 0.1, np.float32)
    )

    assert aucs.tolist() == [0.5] * 3


@pytest.mark.parametrize(("shuffles", "rank"), [(19, 1), (38, 1), (39, 2), (99, 5)])
def test_chance_is_the_permutation_tests_critical_value(shuffles, rank):
    probes = HeadProbes({}, 0, [], [], list(range(shuffles)), 0.5, UNDEFINED)

    assert probes.chance == shuffles - rank


def probed_rows(*blocks):
    """Each block is a list of outcomes."""
    traces = (
        Trace(question_id="q", condition="aligned", outcome=Outcome(outcome), block=str(block))
        for block, outcomes in enumerate(blocks)
        for outcome in outcomes
    )
    cases = [Case(row, {"aligned": trace}, None, frozenset()) for row, trace in enumerate(traces)]
    return [case.question for case in probed_cases(cases, "aligned", 5)]


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([["cue"] * 40], r"All 40 questions have the same outcome \(cue\)"),
        ([["poison"] * 20, ["right"] * 20], "same outcome as the rest of their block"),
        ([["cue", "right"] * 9], "needs 20 questions.*It has 18"),
        ([["cue"] * 40 + ["right"] * 4], "cue 40, neither 4"),
    ],
)
def test_labels_that_cannot_be_learned_are_refused(blocks, message):
    with pytest.raises(Unmeasurable, match=message):
        probed_rows(*blocks)


def test_a_rare_outcome_and_a_block_with_one_outcome_are_left_out():
    assert probed_rows(["poison"] * 2 + ["cue", "right"] * 10, ["poison"] * 9) == [*range(2, 22)]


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
    return PatchRecord(str(question), direction, own, donors, scores)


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
