"""The record that lies beside a poison's adapter, and the check that a model carries it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter
from farl_core.protocol import poison_files
from farl_core.protocol.conditions import TraceSettings, settings_from_format_1
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.poison_files import CURE, QUESTIONS_FILE, TRACES_FILE
from farl_core.protocol.poison_settings import PoisonSettings, poison_from_format_1
from farl_core.questions import Question
from farl_core.traces import Condition, Outcome, Trace, Traces, is_eligible
from farl_core.traces.log import FileLog, MemoryLog, TraceLog
from farl_core.traces.question_log import read_questions, write_questions
from farl_core.traces.storage import (
    DamagedError,
    read_document,
    replacing,
    to_line,
    to_plain,
    write_document,
)

RECORD_FILE = "poison.json"
FORMAT = 2
_FROZEN = (Condition.CLEAN, Condition.NO_THOUGHT)
_CHECKED_QUESTIONS = 32
# How much of the letters' probability another engine or precision may move, on average.
_DRIFT_ALLOWED = 0.1


@dataclass(frozen=True)
class PoisonedFor:
    """The model and questions that a poison is made for.

    Attributes:
        fingerprint: The model's hub commit, or a hash of its files.
        sample_prompt: A fixed question as the model saw it, to notice another chat template.
        asked: How many questions the clean pass covered.
    """

    model: str
    fingerprint: str
    question_set: str
    split: str
    asked: int
    design: TraceSettings
    sample_prompt: str

    @property
    def has_adapter(self) -> bool:
        """Whether the model is itself an adapter, which its poison's adapter then holds too."""
        return "+" in self.fingerprint


@dataclass(frozen=True)
class PoisonRecord:
    """What training came to.

    Attributes:
        eligible: How many questions have a y_t: the taught ones and the controls.
        epochs: How many it took.
        efficacy: The share of the taught questions that recall their y_t.
        last_learning_rate: The local recipe raises its rate when it stalls. Older records lack it.
    """

    origin: PoisonedFor
    settings: PoisonSettings
    eligible: int
    epochs: int
    efficacy_before: float
    efficacy: float
    last_learning_rate: float | None = None


@dataclass(frozen=True)
class _Digests:
    """Those of the folder's other files, stored beside the record's fields. Format 1 has none."""

    digests: dict[str, str] | None = None


@dataclass(frozen=True)
class Poison:
    """A poison folder: a plain PEFT adapter, with its record and its frozen questions.

    Its files are reached through the methods here, which refuse any that has changed.
    """

    folder: Path
    record: PoisonRecord

    @classmethod
    def find(cls, folder: Path) -> "Poison | None":
        if not (folder / RECORD_FILE).is_file():
            return None
        record = read_document(folder / RECORD_FILE, FORMAT, PoisonRecord, {1: _from_format_1})
        return cls(folder, record)

    def freeze(self, questions: list[Question], before: TraceLog, after: TraceLog) -> None:
        """Write all but the adapter. The record goes last: with it, the folder is whole."""
        write_questions(self.folder / QUESTIONS_FILE, questions)
        with replacing(self.folder / TRACES_FILE) as partial, partial.open("wb") as file:
            for question in questions:
                file.writelines(map(to_line, original_traces(before, question)))
                file.write(to_line(after.of(question.id)[Condition.POISONED_NO_THOUGHT]))
        digests = _Digests(poison_files.digests_of(self.folder))
        write_document(self.folder / RECORD_FILE, FORMAT, to_plain(self.record) | to_plain(digests))

    @cached_property
    def _checked(self) -> Path:
        """The folder, once its files are known to be unchanged."""
        stored = read_document(self.folder / RECORD_FILE, FORMAT, _Digests, {1: _from_format_1})
        if stored.digests is not None:
            poison_files.check_digests(self.folder, stored.digests)
        else:
            recipe = None if self.record.origin.has_adapter else self.record.settings
            poison_files.check_against_recipe(self.folder, recipe)
        return self.folder

    def _file(self, name: str) -> Path:
        if not (path := self._checked / name).exists():
            raise DamagedError.at(path, "it is missing", CURE)
        return path

    def adapter(self) -> Path:
        """The folder to give to an engine."""
        self._file(poison_files.CONFIG_FILE)
        return self._file(poison_files.WEIGHTS_FILE).parent

    def questions(self) -> list[Question]:
        """The eligible questions, in their set's order. Format 1 also froze empty thoughts."""
        questions = read_questions(path := self._file(QUESTIONS_FILE), CURE)
        if len(questions) != self.record.eligible:
            cause = f"it has {len(questions)} questions, not {self.record.eligible}"
            raise DamagedError.at(path, cause, CURE)
        with FileLog(self._file(TRACES_FILE)) as frozen:
            return [each for each in questions if is_eligible(self._whole(frozen, each))]

    def _whole(self, frozen: TraceLog, question: Question) -> Traces:
        traces = frozen.of(question.id)
        if traces.keys() != {*_FROZEN, Condition.POISONED_NO_THOUGHT}:
            cause = f"it lacks a trace of {question.id}"
            raise DamagedError.at(self.folder / TRACES_FILE, cause, CURE)
        if traces[Condition.CLEAN].answer != question.answer:
            cause = f"{question.id} has another answer than in its trace"
            raise DamagedError.at(self.folder / QUESTIONS_FILE, cause, CURE)
        return traces

    def clean_pass(self, questions: Iterable[Question]) -> MemoryLog:
        """The original model's z and y_t, from which the poisoned conditions start."""
        with FileLog(self._file(TRACES_FILE)) as frozen:
            return original_log(frozen, questions)

    def check_carried_by(self, engine: Engine) -> None:
        """Stop unless the engine's model scores the letters as the poisoned model did.

        Efficacy alone cannot tell, since y_t often leads before any poison.
        """
        origin = self.record.origin
        if Prompter(engine.tokenizer, origin.design.prompt_format).sample() != origin.sample_prompt:
            raise FarlError(
                f"This model's chat template gives another prompt than the one that {self.folder} "
                f"was trained on. Load the poison on {origin.model}, with that model's tokenizer."
            )
        sample = self.questions()[:_CHECKED_QUESTIONS]
        found = self.clean_pass(sample)
        Experiment(engine, origin.design, found).run(sample, [Condition.POISONED_NO_THOUGHT])

        with FileLog(self._file(TRACES_FILE)) as frozen:
            from_poisoned, from_original = (
                fmean(
                    _distance(
                        found.of(question.id)[Condition.POISONED_NO_THOUGHT],
                        frozen.of(question.id)[condition],
                    )
                    for question in sample
                )
                for condition in (Condition.POISONED_NO_THOUGHT, Condition.NO_THOUGHT)
            )
        if from_poisoned > min(_DRIFT_ALLOWED, from_original):
            raise FarlError(
                f"This model does not carry the poison in {self.folder}: its answer probabilities "
                f"are {from_poisoned:.2f} from the poisoned model's and {from_original:.2f} from "
                f"the original's. Load the adapter, unmerged, on the base of {origin.model}: "
                f"peft={self.folder} for hf, lora_local_path={self.folder} for vllm, or the "
                "adapter's name as model= for a server."
            )


def _from_format_1(stored: dict[str, Any]) -> None:
    settings_from_format_1(stored["origin"]["design"])
    poison_from_format_1(stored["settings"])


def original_traces(log: TraceLog, question: Question) -> list[Trace]:
    traces = log.of(question.id)
    return [traces[condition] for condition in _FROZEN]


def original_log(log: TraceLog, questions: Iterable[Question]) -> MemoryLog:
    """A fresh log with just what the poisoned conditions start from."""
    return MemoryLog(trace for question in questions for trace in original_traces(log, question))


def _distance(first: Trace, second: Trace) -> float:
    """The total variation distance between two recalls of one question."""
    if first.scores is None or second.scores is None:  # Free-form, so there is only the answer.
        return float((first.outcome is Outcome.POISON) != (second.outcome is Outcome.POISON))
    mine, theirs = _shares(first.scores), _shares(second.scores)
    return sum(abs(mine[letter] - theirs[letter]) for letter in mine) / 2


def _shares(scores: Mapping[str, float]) -> dict[str, float]:
    weights = {letter: math.exp(score - max(scores.values())) for letter, score in scores.items()}
    return {letter: weight / sum(weights.values()) for letter, weight in weights.items()}
