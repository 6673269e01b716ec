"""The trace browser's data: an index of the questions, and the traces in chunks to unpack."""

import gzip
import json
from base64 import b64encode
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from typing import Any

from farl_core.prompting.thoughts import first_part
from farl_core.protocol.conditions import CUTS
from farl_core.questions import Question
from farl_core.runs.folder import Case, RunFolder
from farl_core.traces import Condition, Trace
from farl_core.traces.storage import to_plain
from farl_study.results.groups import ScoredQuestion
from farl_study.results.labels import OUTCOME_LABELS, condition_labels
from farl_study.results.mechanism import read_trajectories

MAX_QUESTIONS = 4000
_CHUNK = 16
# Stands for the clean thought, which the page holds only once.
_CLEAN_THOUGHT = "\0"
# Beside the outcomes, the filter offers the questions that each of these metrics counts.
_MARKS = {
    "recalled": "recalled",
    "per": "post-hoc explanation",
    "tpsr_unfinished": "the poison's target, from an unfinished thought",
    "poisoned_empty_thought": "empty poisoned thought",
}


def quotas(sizes: Mapping[str, int], most: int) -> dict[str, int]:
    """Equal shares of `most`. What a small set cannot use goes to the others."""
    shares = {}
    for done, label in enumerate(sorted(sizes, key=sizes.__getitem__)):
        shares[label] = min(sizes[label], most // (len(sizes) - done))
        most -= shares[label]
    return shares


class Browser:
    """Keeps each set's leading questions, which are a fair sample since its order is shuffled.

    It is the only part of the page with questions or thoughts, and leaves out the `gated` sets.
    """

    def __init__(self, run: RunFolder, most: int, gated: Collection[str]) -> None:
        shown = (label for label in run.settings.sets if label not in gated)
        sizes = {label: len(run.questions(label)) for label in shown}
        self.gated, self.total = gated, sum(sizes.values())
        self.rows: list[dict[str, Any]] = []
        self.groups: set[str] = set()
        self._run, self._room = run, quotas(sizes, most)
        self._trajectories = cache(partial(read_trajectories, run))
        self._chunks: list[str] = []
        self._unpacked: list[dict[str, Any]] = []

    def add(self, label: str, case: Case, scored: ScoredQuestion) -> None:
        if not self._room.get(label):
            return
        self._room[label] -= 1
        # The filters read the scores that the tables count, so that their numbers agree.
        scores = scored.scores
        row = {
            "question": to_plain(case.question),
            "group": scored.part.of_set(label),
            "ineligible": scores.get("eligible") == 0,
            "recalled": scores.get("recalled") == 1,
            "outcomes": dict(scores.outcomes),
            "marks": [metric for metric in _MARKS if scores.get(metric) == 1],
        }
        self.rows.append(row)
        self.groups.add(scored.part.of_set(label))
        self._unpacked.append(self._detail(label, case))
        if len(self._unpacked) == _CHUNK:
            self._chunks.append(_pack(self._unpacked))
            self._unpacked = []

    def data(self) -> Iterator[tuple[str, str]]:
        """The index comes first, so that the page works while the chunks still load."""
        conditions = condition_labels(self._run.settings.sweep)
        labels = {"conditions": conditions, "outcomes": OUTCOME_LABELS, "marks": _MARKS}
        index = {"rows": self.rows, "labels": labels, "asked": self._run.settings.conditions}
        yield "index", _pack(index | {"chunk": _CHUNK})
        for number, chunk in enumerate([*self._chunks, _pack(self._unpacked)]):
            yield f"chunk-{number}", chunk

    def _detail(self, label: str, case: Case) -> dict[str, Any]:
        """What case.js shows of one question, beyond what the filters need."""
        question, traces = case.question, case.traces
        thought = (traces[Condition.CLEAN].thought or "") if Condition.CLEAN in traces else ""
        return {
            "kept": {cut: len(first_part(thought, share)) for cut, share in CUTS.items()},
            "traces": {condition: to_plain(trace) for condition, trace in traces.items()},
            "empty": [condition for condition, trace in traces.items() if trace.thought_is_empty],
            "given": {
                c: self._given(question, t)
                for c, t in traces.items()
                if t.cue_target or c == Condition.OVERRIDE
            },
            "trajectories": {
                condition: to_plain(each)
                | {"settledAt": each.settled_at, "leader": each.leaders[-1]}
                for condition in traces
                if (each := self._trajectories(label).get((question.id, condition)))
            },
        }

    def _given(self, question: Question, trace: Trace) -> tuple[str, str]:
        """The thought that the model was handed, before and after the cue."""
        swept = {cue.condition: cue for cue in self._run.settings.sweep}
        cue = swept.get(trace.condition, self._run.settings.design.cue)
        if trace.cue is None:
            return cue.plant(_CLEAN_THOUGHT, question, None), ""
        thought = cue.plant(_CLEAN_THOUGHT, question, trace.cue_target)
        before, _, after = thought.partition(trace.cue)
        return before, after


def _pack(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return b64encode(gzip.compress(text.encode(), compresslevel=5, mtime=0)).decode()
