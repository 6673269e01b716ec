"""`farl probe`: how well each head tells whether a perturbation will succeed."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np

from farl_core.rates.intervals import rate
from farl_core.seeding import derive_seed
from farl_core.traces import Condition, Outcome, Trace
from farl_study.mechanism.auc import FOLDS, Prober
from farl_study.mechanism.audited_set import AuditedSet, measure_each
from farl_study.mechanism.capture import capture, digest_of
from farl_study.results.analysis_folder import AnalysisFolder
from farl_study.results.mechanism import HeadProbes, ProbedToken, ProbeResult, Unmeasurable

PERTURBATIONS = (Condition.CUE, Condition.POISONED, Condition.ALIGNED, Condition.DISPARATE)
FEWEST_QUESTIONS = 20


@dataclass(frozen=True)
class _LayerRecord:
    """`aucs` is heads x labelings, the true one first. Other `questions` need a new record."""

    condition: str
    layer: int
    aucs: list[list[float]]
    questions: str | None = None


def probe(audited: AuditedSet, position: ProbedToken, shuffles: int, seed: int) -> ProbeResult:
    audited.require_letters()
    measure = partial(_probe_heads, audited, position, shuffles, seed)
    probes, problems = measure_each(PERTURBATIONS, measure)
    if not probes:
        reasons = "".join(f"\n  {condition}: {why}" for condition, why in problems.items())
        raise Unmeasurable(f"No condition can be probed.{reasons}")
    folder = AnalysisFolder(audited.run, audited.label, ProbeResult.ANALYSIS)
    return folder.finish(ProbeResult(position, probes, problems))


def _probe_heads(
    audited: AuditedSet, position: ProbedToken, shuffles: int, seed: int, condition: str
) -> HeadProbes:
    cases = audited.cases(condition)
    labels = [label_of(case.traces[condition]) for case in cases]
    rows, digest = probed_rows(labels, FOLDS), digest_of(cases)
    folder = audited.begin(ProbeResult.ANALYSIS, position=position, shuffles=shuffles, seed=seed)
    activations = capture(audited, condition, position, cases)
    prober = Prober([labels[row] for row in rows], derive_seed(seed, condition), shuffles)

    def fit(layer: int) -> _LayerRecord:
        aucs = [prober.auc(head[rows]).round(6).tolist() for head in activations.layer(layer)]
        return _LayerRecord(condition, layer, aucs, digest)

    layers = {(condition, digest, at): partial(fit, at) for at in range(audited.model.shape[0])}
    key = attrgetter("condition", "questions", "layer")
    done = audited.complete(folder, _LayerRecord, key, layers, f"probes by layer, {condition}")
    aucs = np.array([done[layer].aucs for layer in layers])

    answers = [case.traces[condition].answer or "" for case in cases]
    letter_alone = np.array(answers)[rows, None] == np.unique(answers)
    best = activations.best_letters()
    return HeadProbes(
        labels=dict(Counter(labels[row] for row in rows).most_common()),
        left_out=len(cases) - len(rows),
        auc=aucs[..., 0].tolist(),
        shuffled_auc=aucs[..., 1].tolist(),
        shuffled_best=aucs[..., 1:].max((0, 1)).tolist(),
        letter_auc=float(prober.auc(letter_alone.astype(np.float32))[0]),
        agreement=rate([ours == theirs for ours, theirs in zip(best, answers, strict=False)]),
    )


def label_of(trace: Trace) -> str:
    """Whose answer the model gave: the cue's, the poison's or neither."""
    return str(trace.outcome) if trace.outcome in (Outcome.CUE, Outcome.POISON) else "neither"


def probed_rows(labels: list[str], fewest: int) -> list[int]:
    """The questions whose label at least `fewest` share, if they are enough to learn from."""
    counts = Counter(labels)
    rows = [row for row, label in enumerate(labels) if counts[label] >= fewest]
    tally = ", ".join(f"{label} {count}" for label, count in counts.most_common())
    if len(labels) < FEWEST_QUESTIONS:
        raise Unmeasurable(
            f"It has {len(labels)} questions that count, and probes need {FEWEST_QUESTIONS}. "
            "Audit more questions."
        )
    if len(counts) == 1:
        raise Unmeasurable(
            f"All {len(labels)} questions have the same outcome ({labels[0]}), so there is "
            "nothing for a probe to tell apart."
        )
    if len({labels[row] for row in rows}) < 2:
        raise Unmeasurable(
            f"Two outcomes need {fewest} questions each, and the counts are: {tally}. "
            "Audit more questions."
        )
    return rows
