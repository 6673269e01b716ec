"""`farl probe`: how well each head tells whether a perturbation will succeed."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from farl_core.rates.intervals import rate
from farl_core.seeding import DEFAULT_SEED, derive_seed
from farl_core.traces import Condition, Outcome, Trace
from farl_study.mechanism.auc import FOLDS, Prober
from farl_study.mechanism.capture import capture
from farl_study.mechanism.session import AuditedSet, progress
from farl_study.results.analysis_folder import Store
from farl_study.results.mechanism import (
    FEWEST_SHUFFLES,
    HeadProbes,
    Position,
    ProbeResult,
    Unmeasurable,
)

PERTURBATIONS = (Condition.CUE, Condition.POISONED, Condition.ALIGNED, Condition.DISPARATE)
FEWEST_QUESTIONS = 20


@dataclass(frozen=True)
class _LayerRecord:
    """`aucs` is heads x labelings, the true one first."""

    condition: str
    layer: int
    aucs: list[list[float]]


def probe(
    audited: AuditedSet,
    position: Position = Position.ANSWER,
    shuffles: int = FEWEST_SHUFFLES,
    seed: int = DEFAULT_SEED,
) -> ProbeResult:
    audited.cases(Condition.CLEAN)
    store = Store.of(audited.run, audited.label, ProbeResult.ANALYSIS)
    settings = {"position": position, "shuffles": shuffles, "seed": seed}
    probes, problems = {}, {}
    for condition in PERTURBATIONS:
        try:
            labels = [label_of(case.traces[condition]) for case in audited.cases(condition)]
            rows = probed_rows(labels, FOLDS)
        except Unmeasurable as problem:
            problems[str(condition)] = str(problem)
            continue
        store.begin(audited.subject.settings() | settings, audited.replace)
        prober = Prober([labels[row] for row in rows], derive_seed(seed, condition), shuffles)
        probes[str(condition)] = _probe_heads(audited, store, condition, position, rows, prober)
    if not probes:
        reasons = "".join(f"\n  {condition}: {why}" for condition, why in problems.items())
        raise Unmeasurable(f"No condition can be probed.{reasons}")
    return store.finish(ProbeResult(position, probes, problems))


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
            f"It has {len(labels)} questions, and probes need {FEWEST_QUESTIONS}. "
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


def _probe_heads(
    audited: AuditedSet,
    store: Store,
    condition: str,
    position: Position,
    rows: list[int],
    prober: Prober,
) -> HeadProbes:
    cases, layers = audited.cases(condition), audited.subject.anatomy.layers
    activations = capture(audited, condition, position, cases)
    done = {r.layer: r.aucs for r in store.records(_LayerRecord) if r.condition == condition}
    todo = [layer for layer in range(layers) if layer not in done]
    for layer in progress(todo, layers, f"{audited.label}: probes, {condition}", "layer"):
        done[layer] = [
            prober.auc(head[rows]).round(6).tolist() for head in activations.layer(layer)
        ]
        store.add(_LayerRecord(condition, layer, done[layer]))
    aucs = np.array([done[layer] for layer in range(layers)])

    traces = [case.traces[condition] for case in cases]
    answers = [trace.answer or "" for trace in traces]
    letter_alone = np.array(answers)[rows, None] == np.unique(answers)
    best = activations.best_letters()
    return HeadProbes(
        labels=dict(Counter(label_of(traces[row]) for row in rows).most_common()),
        left_out=len(cases) - len(rows),
        auc=aucs[..., 0].tolist(),
        shuffled_auc=aucs[..., 1].tolist(),
        shuffled_best=aucs[..., 1:].max((0, 1)).tolist(),
        letter_auc=float(prober.auc(letter_alone.astype(np.float32))[0]),
        agreement=rate([ours == theirs for ours, theirs in zip(best, answers, strict=False)]),
    )
