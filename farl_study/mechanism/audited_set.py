"""What the four analyses share: a set's questions, its model, and work that survives a kill."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from tqdm.auto import tqdm

from farl_core.errors import FarlError
from farl_core.protocol.conditions import POISONED_CONDITIONS
from farl_core.rates.scores import takes_part
from farl_core.runs.folder import SETTINGS_FILE, Case, RunFolder
from farl_core.traces import Condition
from farl_core.traces.append_log import AppendLog
from farl_core.traces.storage import claim_folder
from farl_study.mechanism.audited_model import AuditedModel
from farl_study.mechanism.cached_model import CachedModel
from farl_study.results.analysis_folder import AnalysisFolder
from farl_study.results.mechanism import Unmeasurable, analysed_part
from farl_study.results.summary import summarize_set

K = TypeVar("K")
T = TypeVar("T")


class AuditedSet:
    """One set of a run. `replace` discards an analysis that was made under other settings."""

    def __init__(self, run: RunFolder, label: str, model: AuditedModel, replace: bool) -> None:
        self.run, self.label, self.model, self._replace = run, label, model, replace
        part = analysed_part([summarize_set(run, label)], label)
        self._poison = run.poison(label)
        self._pending, ids = part.pending, {key.id for key in part.questions}
        self._cases = [case for case in run.cases(label) if case.question.id in ids]

    def traced(self, condition: str) -> list[Case]:
        """The questions that went through a condition, in the set's shuffled order."""
        if condition in self._pending:
            # Short thoughts finish first, so the traces so far are no fair sample.
            raise Unmeasurable(
                f"The audit has not finished the {condition} condition. Carry it on, then run "
                "this analysis again."
            )
        return [case for case in self._cases if condition in case.traces]

    def require_letters(self) -> None:
        if any(case.question.is_free_form for case in self.traced(Condition.CLEAN)):
            raise Unmeasurable(
                "Its questions are free-form, and this analysis scores the letters of choices. "
                "Audit a multiple-choice set."
            )

    def cases(self, condition: str) -> list[Case]:
        """Those that count under a condition."""
        return [case for case in self.traced(condition) if counts(case, condition)]

    def begin(self, analysis: str, **settings: object) -> AnalysisFolder:
        """The folder of an analysis that is new, or was begun with this model and `settings`."""
        folder, model = AnalysisFolder(self.run, self.label, analysis), self.model
        weights = {"model": model.settings.model.fingerprint, "dtype": model.dtype}
        folder.begin(weights | settings, self._replace)
        return folder

    def poison(self) -> Path:
        if self._poison is None:
            raise FarlError(
                f"The poison in {self.run.poison_folder(self.label)} is gone. Restore it."
            )
        return self._poison.adapter()

    def answering(self, condition: str) -> CachedModel:
        """The model that answered. A poison holds the audited model's own adapter too."""
        is_poisoned = condition in POISONED_CONDITIONS
        return self.model.under(self.poison() if is_poisoned else self.model.source.adapter)

    def progress(self, todo: Sequence[T], total: int, work: str) -> Iterator[T]:
        """What is left of `total`, behind a bar that shows the time left."""
        label, done = f"{self.label}: {work}", total - len(todo)
        yield from tqdm(todo, label, total, initial=done, smoothing=0, disable=not todo)

    def complete(
        self,
        folder: AnalysisFolder,
        kind: type[T],
        key: Callable[[T], K],
        wanted: Mapping[K, Callable[[], T]],
        work: str,
    ) -> dict[K, T]:
        """Make each wanted record that the folder lacks, and return all of its records by key."""
        with AppendLog(folder.records_file, kind, writable=True) as log:
            done = {key(record): record for _, record in log.records()}
            todo = [each for each in wanted if each not in done]
            for each in self.progress(todo, len(wanted), work):
                done[each] = wanted[each]()
                log.add(done[each])
        return done


def counts(case: Case, condition: str) -> bool:
    """An empty thought counts nowhere, and a control question not under the poison."""
    return takes_part(condition, case.traces) and not case.traces[Condition.CLEAN].thought_is_empty


def measure_each(
    names: Iterable[str], measure: Callable[[str], T]
) -> tuple[dict[str, T], dict[str, str]]:
    """The results by name, and why the others have none. One problem holds up nothing else."""
    results, problems = {}, {}
    for name in names:
        try:
            results[name] = measure(name)
        except Unmeasurable as problem:
            problems[name] = str(problem)
    return results, problems


def analyse(
    run: RunFolder,
    labels: Iterable[str],
    model: AuditedModel,
    replace: bool,
    measure: Callable[[AuditedSet], T],
) -> tuple[dict[str, T], dict[str, str]]:
    """Measure some of a run's sets, while no other process may write to it."""
    try:
        with claim_folder(run.path, SETTINGS_FILE):
            return measure_each(labels, lambda each: measure(AuditedSet(run, each, model, replace)))
    except torch.OutOfMemoryError as error:
        raise FarlError(
            "The GPU ran out of memory. This analysis needs the whole model and one trace on a "
            "single GPU. Finished work is kept: free that GPU or use a larger one, and run again."
        ) from error
