"""Replaying an audit's traces to read the heads. Probing and patching share what this saves."""

import hashlib
from collections.abc import Sequence

import torch

from farl_core.protocol.conditions import POISONED_CONDITIONS
from farl_study.mechanism.activations import Activations
from farl_study.mechanism.anatomy import read_heads
from farl_study.mechanism.contexts import Position, at_answer, thought_of, whole_response
from farl_study.mechanism.session import AuditedSet, progress
from farl_study.results.analysis_folder import Store
from farl_study.results.run_folder import Case


def capture(
    audited: AuditedSet, condition: str, position: Position, cases: Sequence[Case]
) -> Activations:
    """Row i belongs to `cases[i]`. What is on the disk already is not read again."""
    ids = "\0".join(case.question.id for case in cases).encode()
    settings = audited.subject.settings() | {"questions": hashlib.sha256(ids).hexdigest()[:16]}
    if condition in POISONED_CONDITIONS:
        settings["poison"] = audited.subject.poison_digest(audited.label)
    store = Store.of(audited.run, audited.label, f"heads/{condition}-{position}")
    activations = Activations(store.begin(settings, audited.replace).folder, len(cases))

    todo = [(rows, row) for rows in activations.missing() for row in rows]
    heads, letters = [], ""
    for rows, row in progress(todo, len(cases), f"{audited.label}: heads, {condition}"):
        captured, letter = _read(audited, cases[row], condition, position)
        heads.append(captured)
        letters += letter
        if row == rows[-1]:
            activations.write(rows, heads, letters)
            heads, letters = [], ""
    return activations


def _read(
    audited: AuditedSet, case: Case, condition: str, position: Position
) -> tuple[torch.Tensor, str]:
    prompter, cue = audited.subject.prompter, audited.run.settings.design.cue
    model = audited.subject.answering(audited.label, condition)
    if position is Position.LAST:
        return read_heads(model, whole_response(prompter, case, condition, cue))[0], ""
    [context] = at_answer(prompter, case.question, thought_of(case, condition, cue))
    heads, logits = read_heads(model, context.tokens)
    return heads, case.question.letters[int(logits[context.letters].argmax())]
