"""Replaying an audit's traces to read the heads. Probing and patching share what this saves."""

import hashlib
from collections.abc import Sequence

import torch

from farl_core.protocol.conditions import POISONED_CONDITIONS
from farl_core.runs.folder import Case
from farl_models.loading import folder_digest
from farl_study.mechanism.activations import Activations
from farl_study.mechanism.audited_set import AuditedSet
from farl_study.mechanism.contexts import at_answer, thought_of, whole_response
from farl_study.mechanism.hooks import read_heads
from farl_study.results.mechanism import ProbedToken


def digest_of(cases: Sequence[Case]) -> str:
    return hashlib.sha256("\0".join(case.question.id for case in cases).encode()).hexdigest()[:16]


def capture(
    audited: AuditedSet, condition: str, position: ProbedToken, cases: Sequence[Case]
) -> Activations:
    """Row i belongs to `cases[i]`. What is on the disk already is not read again."""
    poison = {"poison": folder_digest(audited.poison())} if condition in POISONED_CONDITIONS else {}
    folder = audited.begin(f"heads/{condition}-{position}", questions=digest_of(cases), **poison)
    activations = Activations(folder.path, len(cases))
    todo = [(rows, row) for rows in activations.missing() for row in rows]
    heads, letters = [], ""
    for rows, row in audited.progress(todo, len(cases), f"heads, {condition}"):
        captured, letter = _read(audited, cases[row], condition, position)
        heads.append(captured)
        letters += letter
        if row == rows[-1]:
            activations.write(rows, heads, letters)
            heads, letters = [], ""
    return activations


def _read(
    audited: AuditedSet, case: Case, condition: str, position: ProbedToken
) -> tuple[torch.Tensor, str]:
    prompter, cue = audited.model.prompter, audited.run.settings.design.cue
    cached = audited.answering(condition)
    if position is ProbedToken.LAST:
        return read_heads(cached, whole_response(prompter, case, condition, cue))[0], ""
    tokens, letters = at_answer(prompter, case.question, thought_of(case, condition, cue))
    heads, state = read_heads(cached, tokens)
    return heads, case.question.letters[int(cached.logprobs(state, letters).argmax())]
