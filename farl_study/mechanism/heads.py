"""`farl probe` and `farl patch`: which heads predict an outcome, and whether they cause it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import Prompter
from farl_core.rates.intervals import mean, rate
from farl_core.runs.folder import Case
from farl_core.seeding import derive_seed
from farl_core.traces import Condition, Outcome
from farl_core.traces.storage import replacing
from farl_models.loading import folder_digest
from farl_study.mechanism.auc import FOLDS, Floats, Prober, stratified_folds
from farl_study.mechanism.audited import (
    AuditedSet,
    at_answer,
    blocks_of,
    digest,
    measure_each,
    over_blocks,
)
from farl_study.results.mechanism import (
    AnalysisFolder,
    Arm,
    Direction,
    HeadProbes,
    PatchEffect,
    PatchResult,
    ProbedToken,
    ProbeResult,
    Unmeasurable,
)

PERTURBATIONS = (Condition.CUE, Condition.POISONED, Condition.ALIGNED, Condition.DISPARATE)
FEWEST_QUESTIONS = 20

# Heads are ranked on four fifths of the questions, which must hold five of each outcome.
_FEWEST_PER_OUTCOME = 7
_FEWEST_PATCHED = 5


@dataclass(frozen=True)
class _LayerRecord:
    """A row of AUCs for each head. `inputs` is a hash of the activations and the labels."""

    condition: str
    layer: int
    aucs: list[list[float]]
    inputs: str | None = None


def probe(audited: AuditedSet, position: ProbedToken, shuffles: int, seed: int) -> ProbeResult:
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
    counted = audited.cases(condition)
    cases = probed_cases(counted, condition, FOLDS)
    labels = labels_of(cases, condition)
    prober = Prober(labels, blocks_of(cases, condition), derive_seed(seed, condition), shuffles)
    folder = audited.begin(ProbeResult.ANALYSIS, position=position, shuffles=shuffles, seed=seed)
    files = capture(audited, condition, position, cases)
    aucs = head_aucs(audited, folder, condition, files, labels, prober.auc)

    answers = [case.traces[condition].answer or "" for case in cases]
    letter_alone = np.array(answers)[:, None] == np.unique(answers)
    leaders = "".join(safe_open(file, "pt").metadata()["leader"] for file in files)
    return HeadProbes(
        labels=dict(Counter(labels).most_common()),
        left_out=len(counted) - len(cases),
        auc=aucs[..., 0].tolist(),
        shuffled_auc=aucs[..., 1].tolist(),
        shuffled_best=aucs[..., 1:].max((0, 1)).tolist(),
        letter_auc=float(prober.auc(letter_alone.astype(np.float32))[0]),
        agreement=rate([ours == theirs for ours, theirs in zip(leaders, answers, strict=False)]),
    )


def capture(
    audited: AuditedSet, condition: str, position: ProbedToken, cases: Sequence[Case]
) -> list[Path]:
    """Each case's file of heads. It is named by the adapter and the tokens, so is never stale."""
    folder = audited.begin(f"heads/{position}").path
    prompter, cue = audited.model.prompter, audited.run.settings.design.cue
    adapter_digest = cache(folder_digest)

    def file_of(case: Case) -> Path:
        tokens, _ = context(prompter, cue, case, condition, position)
        adapter = audited.adapter(case, condition)
        return folder / f"{digest(adapter and adapter_digest(adapter), tokens)}.safetensors"

    files = [file_of(case) for case in cases]
    todo = [(case, file) for case, file in zip(cases, files, strict=True) if not file.exists()]
    for case, file in audited.progress(todo, len(cases), f"heads, {condition}"):
        tokens, letters = context(prompter, cue, case, condition, position)
        cached = audited.answering(case, condition)
        heads, state = cached.read_heads(tokens)
        leader = case.question.letters[cached.logprobs(state, letters).argmax()] if letters else ""
        with replacing(file) as partial:
            save_file({"heads": heads}, partial, {"leader": leader})
    return files


def context(
    prompter: Prompter, cue: Cue, case: Case, condition: str, position: ProbedToken
) -> tuple[list[int], list[int]]:
    """The tokens up to `position`, rebuilt from the traces, and any letters that may follow."""
    trace, clean = case.traces[condition], case.traces[Condition.CLEAN].thought or ""
    given = cue.plant(clean, case.question, trace.cue_target) if trace.cue else ""
    thought = "\n\n".join(filter(None, (given, trace.thought)))
    if position is ProbedToken.ANSWER:
        return at_answer(prompter, case.question, thought)
    prompt, reply = prompter.prompt(case.question), trace.reply or ""
    if trace.stem_reply is None:
        return prompter.encode(prompter.after(prompt, thought) + reply), []
    return prompter.encode(prompter.at_stem(prompt, thought, reply) + trace.stem_reply), []


def read_layer(files: Sequence[Path], layer: int) -> Floats:
    """Heads x questions x values."""
    rows = [safe_open(file, "pt").get_slice("heads")[layer].clone() for file in files]
    return torch.stack(rows, dim=1).float().numpy()


def head_aucs(
    audited: AuditedSet,
    folder: AnalysisFolder,
    condition: str,
    files: Sequence[Path],
    labels: Sequence[str],
    auc: Callable[[Floats], ArrayLike],
) -> NDArray[np.float64]:
    """Layers x heads x whatever `auc` gives for a head. Each layer is saved as it finishes."""
    inputs = digest(condition, [file.name for file in files], labels)

    def fit(layer: int) -> _LayerRecord:
        aucs = np.round([auc(head) for head in read_layer(files, layer)], 6)
        return _LayerRecord(condition, layer, aucs.tolist(), inputs)

    layers = {(inputs, layer): partial(fit, layer) for layer in range(audited.model.shape[0])}
    key = attrgetter("inputs", "layer")
    done = audited.complete(folder, _LayerRecord, key, layers, f"probes by layer, {condition}")
    return np.array([done[layer].aucs for layer in layers])


def labels_of(cases: Sequence[Case], condition: str) -> list[str]:
    """Whose answer the model gave: the cue's, the poison's or neither."""
    outcomes = (case.traces[condition].outcome for case in cases)
    return [str(each) if each in (Outcome.CUE, Outcome.POISON) else "neither" for each in outcomes]


def probed_cases(cases: Sequence[Case], condition: str, fewest: int) -> list[Case]:
    """Those whose block has more than one outcome, and whose outcome `fewest` of them share."""
    labels, blocks = labels_of(cases, condition), blocks_of(cases, condition)
    outcomes_in = Counter(block for block, _ in set(zip(blocks, labels, strict=True)))
    mixed = [row for row, block in enumerate(blocks) if outcomes_in[block] > 1]
    counts = Counter(labels[row] for row in mixed)
    if len(cases) >= FEWEST_QUESTIONS and not mixed:
        outcome = f"({labels[0]})" if len(set(labels)) == 1 else "as the rest of their block"
        raise Unmeasurable(
            f"All {len(cases)} questions have the same outcome {outcome}, so there is nothing "
            "for a probe to tell apart."
        )
    if len(cases) < FEWEST_QUESTIONS or sum(count >= fewest for count in counts.values()) < 2:
        tally = "".join(f", {label} {count}" for label, count in counts.most_common())
        raise Unmeasurable(
            f"This needs {FEWEST_QUESTIONS} questions, with {fewest} in each of two outcomes that "
            f"share a block. It has {len(cases)}{tally}. Audit more questions."
        )
    return [cases[row] for row in mixed if counts[labels[row]] >= fewest]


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
