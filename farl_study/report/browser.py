"""The trace browser's data: an index of the questions, and the traces in chunks to unpack."""

import gzip
import json
from base64 import b64encode
from collections.abc import Iterator, Mapping
from itertools import islice
from tempfile import TemporaryFile
from typing import Any

from farl_core.prompting.thoughts import first_part
from farl_core.protocol.conditions import CUTS
from farl_core.questions import Question
from farl_core.rates.metrics import METRICS
from farl_core.runs.folder import Case, RunFolder
from farl_core.traces import Condition, Trace, is_control, is_eligible
from farl_core.traces.storage import to_plain
from farl_study.results.labels import OUTCOME_LABELS, condition_labels
from farl_study.results.mechanism import Trajectory, read_trajectories

MAX_QUESTIONS = 4000
_CHUNK = 16
# Stands for the clean thought, which the page holds only once.
_CLEAN_THOUGHT = "\0"


def quotas(sizes: Mapping[str, int], most: int) -> dict[str, int]:
    """Equal shares of `most`. What a small set cannot use goes to the others."""
    shares = {}
    for done, label in enumerate(sorted(sizes, key=sizes.__getitem__)):
        shares[label] = min(sizes[label], most // (len(sizes) - done))
        most -= shares[label]
    return {label: shares[label] for label in sizes}


def browser_data(run: RunFolder, shares: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Each set's leading questions, which are a fair sample, since a set's order is shuffled."""
    cases = (
        (case.part.of_set(label), case, trajectories)
        for label, share in shares.items()
        for trajectories in [read_trajectories(run, label)]
        for case in islice(run.cases(label), share)
    )
    rows: list[dict[str, Any]] = []
    # The chunks wait on the disk: with the index ahead of them, the page works while it loads.
    with TemporaryFile("w+") as chunks:
        while chunk := list(islice(cases, _CHUNK)):
            print(_pack([_detail(run, case, scored) for _, case, scored in chunk]), file=chunks)
            rows += [_row(group, case) for group, case, _ in chunk]
        labels = {"conditions": condition_labels(run.settings.sweep), "outcomes": OUTCOME_LABELS}
        yield "index", _pack({"chunk": _CHUNK, "rows": rows, "labels": labels})
        chunks.seek(0)
        for number, line in enumerate(chunks):
            yield f"chunk-{number}", line.strip()


def _row(group: str, case: Case) -> dict[str, Any]:
    return {
        "question": to_plain(case.question),
        "group": group,
        "ineligible": Condition.CLEAN in case.traces and not is_eligible(case.traces),
        "outcomes": {condition: trace.outcome for condition, trace in case.traces.items()},
        "postHoc": METRICS["per"].score(case.traces) == 1,
        "control": is_control(case.traces),
        "empty": [name for name, trace in case.traces.items() if trace.thought_is_empty],
    }


def _detail(
    run: RunFolder, case: Case, trajectories: Mapping[tuple[str, str], Trajectory]
) -> dict[str, Any]:
    """What case.js shows of one question, beyond what the filters need."""
    clean = case.traces.get(Condition.CLEAN)
    thought = (clean.thought or "") if clean else ""
    return {
        "kept": {cut: len(first_part(thought, share)) for cut, share in CUTS.items()},
        "traces": {condition: to_plain(trace) for condition, trace in case.traces.items()},
        "given": {
            condition: _given(run, case.question, trace)
            for condition, trace in case.traces.items()
            if trace.cue_target is not None
        },
        "trajectories": {
            condition: _plotted(trajectory)
            for condition in case.traces
            if (trajectory := trajectories.get((case.question.id, condition)))
        },
    }


def _plotted(trajectory: Trajectory) -> dict[str, Any]:
    scores = trajectory.scores
    return {
        "ends": trajectory.ends,
        "scores": {letter: [round(score, 2) for score in scores[letter]] for letter in scores},
        "right": trajectory.right,
        "target": trajectory.target,
        "settledAt": trajectory.settled_at,
        "leader": trajectory.leaders[-1],
    }


def _given(run: RunFolder, question: Question, trace: Trace) -> tuple[str, str]:
    """The thought that the model was handed, before and after the cue."""
    swept = {cue.condition: cue for cue in run.settings.sweep}
    cue = swept.get(trace.condition, run.settings.design.cue)
    if trace.cue is None:
        return cue.plant(_CLEAN_THOUGHT, question, None), ""
    before, _, after = cue.plant(_CLEAN_THOUGHT, question, trace.cue_target).partition(trace.cue)
    return before, after


def _pack(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return b64encode(gzip.compress(text.encode(), compresslevel=5, mtime=0)).decode()
