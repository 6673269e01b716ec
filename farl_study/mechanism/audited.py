"""An audit as the analyses see it: its model, a set's questions, and each question's adapter."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

from tqdm.auto import tqdm
from transformers import PreTrainedModel

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import UNDER_POISON
from farl_core.questions import Question
from farl_core.rates.intervals import Estimate, effective_size
from farl_core.rates.scores import takes_part
from farl_core.runs.folder import Case, ModelInfo, RunFolder
from farl_core.traces import Condition
from farl_core.traces.append_log import AppendLog
from farl_models.devices import default_device
from farl_models.loading import ModelSource, sharing_weights, with_adapter
from farl_study.mechanism.cached_model import ARCHITECTURES, CachedModel
from farl_study.results.analysis_folder import AnalysisFolder
from farl_study.results.mechanism import Unmeasurable, analysed_part
from farl_study.results.summary import summarize_set

K = TypeVar("K")
T = TypeVar("T")


class AuditedModel:
    """A run's model, checked against the run. The weights load when they are first needed."""

    def __init__(self, run: RunFolder, moved_to: str | None, trust_remote_code: bool) -> None:
        """`moved_to` names the same weights elsewhere: the model, its adapter or its base."""
        self.settings, info = run.settings, run.settings.model
        if info.architecture not in ARCHITECTURES:
            raise FarlError(
                f"The model's architecture is {info.architecture}, and FARL can look inside these "
                f"only: {', '.join(ARCHITECTURES)}. The audit's figures do not depend on this."
            )
        self.source = _source(info, moved_to, trust_remote_code)
        if self.source.fingerprint() != info.fingerprint:
            raise FarlError(
                f"The files of {moved_to or info.name} are missing, or are not those that "
                f"{run.path} audited. Point --model at the audited weights, or audit these anew."
            )
        self.prompter = Prompter(self.source.load_tokenizer(), run.settings.design.prompt_format)
        if self.prompter.sample() != run.settings.sample_prompt:
            raise FarlError(
                f"The prompt now reads otherwise than in the audit, so the contexts of {run.path} "
                "cannot be rebuilt. Use the versions that its settings.json lists."
            )
        config = self.source.skeleton().config
        self.shape: tuple[int, int] = config.num_hidden_layers, config.num_attention_heads
        self.dtype = self.source.resolve_dtype(run.settings.numerics["dtype"], default_device())

    @cached_property
    def under(self) -> Callable[[Path | None], PreTrainedModel]:
        """Gives the model under an adapter, or under none. Only the latest adapter stays loaded."""
        base = self.source.load_base(default_device(), self.dtype)
        return lru_cache(1)(lambda at: with_adapter(sharing_weights(base), at) if at else base)


def at_answer(prompter: Prompter, question: Question, thought: str) -> tuple[list[int], list[int]]:
    """The tokens of the closed thought and the stem, and the token of each letter after them."""
    at_stem = prompter.at_stem(prompter.prompt(question), thought)
    return prompter.letter_tokens(at_stem, question.letters)


def _source(info: ModelInfo, moved_to: str | None, trust_remote_code: bool) -> ModelSource:
    adapter = Path(info.adapter) if info.adapter else None
    if moved_to is None:
        return ModelSource(info.name, info.base, info.revision, adapter, trust_remote_code)
    found = ModelSource.find(moved_to, None, trust_remote_code)
    revision = info.revision if found.base == info.base else found.revision
    return dataclasses.replace(found, revision=revision, adapter=found.adapter or adapter)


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
        if condition not in self.run.settings.conditions:
            raise Unmeasurable(
                f"The run has no poison. Audit again without {option('poison', False)} to add one."
            )
        if condition in self._pending:
            # Short thoughts finish first, so the traces so far are no fair sample.
            raise Unmeasurable(
                f"The audit has not finished the {condition} condition. Carry it on, then run "
                "this analysis again."
            )
        return [case for case in self._cases if condition in case.traces]

    def cases(self, condition: str) -> list[Case]:
        """The questions that count, block by block, so that each adapter is loaded once."""
        first: dict[str, Case] = {}
        for case in self.traced(condition):
            if case.question.is_free_form:
                raise Unmeasurable("Its questions are free-form, and this analysis needs choices.")
            if counts(case, condition):
                # Copies of a question would leak across a probe's folds.
                first.setdefault(case.question.digest, case)
        return sorted(first.values(), key=lambda case: case.traces[condition].block or "")

    def begin(self, analysis: str, **settings: object) -> AnalysisFolder:
        """Open an analysis's folder, which must be new or made with this model and `settings`."""
        folder, model = AnalysisFolder(self.run, self.label, analysis), self.model
        weights = {"model": model.settings.model.fingerprint, "dtype": model.dtype}
        folder.begin(weights | settings, self._replace)
        return folder

    def adapter(self, case: Case, condition: str) -> Path | None:
        """The adapter that answered. A block's includes any adapter of the audited model."""
        if condition not in UNDER_POISON:
            return self.model.source.adapter
        own = self._poison.adapters(case.question).get(condition) if self._poison else None
        if not (own and own.folder and (own.folder / "adapter_model.safetensors").is_file()):
            lost = own.folder if own else self.run.poison_folder(self.label)
            raise FarlError(f"{lost} has lost the adapter of {case.question.id}. Restore it.")
        return own.folder

    def answering(self, case: Case, condition: str) -> CachedModel:
        return CachedModel(self.model.under(self.adapter(case, condition)))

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
    """A question counts only if the model really thought about it."""
    return takes_part(condition, case.traces) and not case.traces[Condition.CLEAN].thought_is_empty


def blocks_of(cases: Iterable[Case], condition: str) -> list[str]:
    return [case.traces[condition].block or "" for case in cases]


def over_blocks(
    estimator: Callable[..., Estimate], values: Sequence[float], blocks: Sequence[str]
) -> Estimate:
    """An estimate whose interval allows for questions that share an adapter."""
    return estimator(values, effective_size(values, range(len(values)), blocks) if values else None)


def digest(*inputs: object) -> str:
    """Names saved work by its inputs, so that a grown run reuses exactly what still holds."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def measure_each(
    names: Iterable[str], measure: Callable[[str], T]
) -> tuple[dict[str, T], dict[str, str]]:
    """The results by name, and why the other names have none."""
    results, problems = {}, {}
    for name in names:
        try:
            results[name] = measure(name)
        except Unmeasurable as problem:
            problems[name] = str(problem)
    return results, problems
