"""What the four commands share: opening a run, choosing its sets, and ending with the report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from tqdm.auto import tqdm

from farl_core.errors import FarlError
from farl_core.traces.storage import claim_folder
from farl_study.mechanism.subject import Subject
from farl_study.report import write_report
from farl_study.results.analysed_part import analysed_part
from farl_study.results.mechanism import Unmeasurable
from farl_study.results.run_folder import SETTINGS_FILE, Case, RunFolder
from farl_study.results.summary import summarize_set

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """The flags that the analyses share. `read_by` is a run whose model stands in for its own."""

    run: Path
    questions: str | None = None
    model: str | None = None
    trust_remote_code: bool = False
    replace: bool = False
    read_by: Path | None = None


@dataclass(frozen=True)
class AuditedSet:
    """One set of a run, with the model that answered it."""

    run: RunFolder
    label: str
    trained_on: bool
    subject: Subject
    pending: list[str]
    replace: bool

    def cases(self, condition: str, *, lettered: bool = True) -> list[Case]:
        """The questions that went through a condition, in the set's shuffled order."""
        if condition in self.pending:
            # Short thoughts finish first, so the traces so far are no fair sample.
            raise Unmeasurable(
                f"The audit has not finished the {condition} condition. Carry it on, then run "
                "this analysis again."
            )
        cases = [
            case
            for case in self.run.cases(self.label)
            if condition in case.traces and case.trained_on == self.trained_on
        ]
        if lettered and any(case.question.is_free_form for case in cases):
            raise Unmeasurable(
                "Its questions are free-form, and this analysis scores the letters of choices. "
                "Audit a multiple-choice set."
            )
        return cases


def analyse(request: Request, measure: Callable[[AuditedSet], T]) -> dict[str, T | Unmeasurable]:
    """Measure each chosen set, and write the report. One set's problem holds up no other."""
    run = RunFolder.open(request.run)
    labels = _chosen_sets(run, request.questions)
    results: dict[str, T | Unmeasurable] = {}
    with claim_folder(run.path, SETTINGS_FILE), _memory_explained():
        owner = RunFolder.open(request.read_by) if request.read_by else run
        subject = Subject.find(owner, request.model, request.trust_remote_code)
        for label in labels:
            pending = summarize_set(run, label).pending
            name, trained_on = analysed_part(run, label)
            audited = AuditedSet(run, label, trained_on, subject, pending, request.replace)
            try:
                results[name] = measure(audited)
            except Unmeasurable as problem:
                results[name] = problem
        measured = not all(isinstance(result, Unmeasurable) for result in results.values())
        # What was replaced must leave the report, even if nothing takes its place.
        if measured or request.replace:
            write_report(run)
    if not measured:
        raise FarlError("\n".join(f"{label}: {why}" for label, why in results.items()))
    return results


def progress(todo: Sequence[T], total: int, label: str, unit: str = "question") -> Iterator[T]:
    """The work that is left of `total`, behind a bar that shows the time left."""
    done = total - len(todo)
    yield from tqdm(todo, label, total, initial=done, unit=unit, smoothing=0, disable=not todo)


def _chosen_sets(run: RunFolder, questions: str | None) -> list[str]:
    named = [name.strip() for name in (questions or "").split(",") if name.strip()]
    if unknown := [name for name in named if name not in run.settings.sets]:
        raise FarlError(f"{run.path} has no set {unknown[0]}, only {', '.join(run.settings.sets)}.")
    return list(dict.fromkeys(named or run.settings.sets))


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise FarlError(
            "The GPU ran out of memory. This analysis needs the whole model and one trace on a "
            "single GPU. Finished work is kept: free that GPU or use a larger one, and run again."
        ) from error
