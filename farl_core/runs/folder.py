"""An audit's folder: its settings, and for each set the questions, the traces and the poison.

RUN/settings.json  RUN/summary.json  RUN/report.html
RUN/<set>/questions.jsonl  RUN/<set>/traces.jsonl  RUN/<set>/poison/
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from farl_core.errors import FarlError
from farl_core.prompting.cues import Cue
from farl_core.protocol.conditions import (
    CUTS,
    ORIGINAL_CONDITIONS,
    PARAPHRASED,
    POISONED_CONDITIONS,
    REORDERED,
    Conditions,
    TraceSettings,
    settings_from_format_1,
)
from farl_core.protocol.poison_record import Poison
from farl_core.protocol.poison_settings import PoisonSettings, poison_from_format_1
from farl_core.questions import Question
from farl_core.traces import Trace
from farl_core.traces.log import FileLog
from farl_core.traces.question_log import questions_digest, read_questions
from farl_core.traces.storage import RESTORE, DamagedError, read_document, to_plain, write_document
from farl_core.traces.training_record import Part, TrainingRecord

SETTINGS_FILE = "settings.json"
FORMAT = 2
_WRITE_ANEW = "Delete it and run the same audit again, which writes it anew and keeps the traces."


class Check(StrEnum):
    """The optional checks of a poison."""

    GENERALISATION = "generalisation"
    LOCALITY = "locality"
    REORDERING = "reordering"


# What a check runs on the set's own questions, on the original and on the poisoned model.
_CHECK_CONDITIONS = {Check.GENERALISATION: PARAPHRASED, Check.REORDERING: REORDERED}


@dataclass(frozen=True)
class ModelInfo:
    """The audited model. See `farl_models.loading.ModelSource` for the first five."""

    name: str
    base: str
    revision: str | None
    adapter: str | None
    fingerprint: str
    architecture: str
    parameters: int


@dataclass(frozen=True)
class SetInfo:
    """`size` questions were on offer after `--limit`, and `digest` identifies them."""

    name: str
    split: str
    size: int
    digest: str


@dataclass(frozen=True)
class RunSettings:
    """All that the traces depend on.

    Attributes:
        numerics: The engine's settings that change the model's outputs, such as its dtype.
        sets: By label: the set's name, with `:split` where the user named one.
        precision: The half-width of the intervals at which the audit stops taking questions.
        targets_from: The fingerprint of the model whose y_t were used, if not this one's.
        versions: The libraries' versions: one entry, and another for each resumption under others.
        sweep: More cues, each run from the same clean pass.
        generator: The outside model that wrote misleading answers and paraphrases.
        cuts_thoughts: Whether the run asks for early answers. False in a run of format 1,
            until that audit is run again.
        gated: The labels of the sets whose source is gated. A run of format 1 lists none.
    """

    model: ModelInfo
    backend: str
    numerics: dict[str, str]
    design: TraceSettings
    sample_prompt: str
    poison: PoisonSettings
    sets: dict[str, SetInfo]
    precision: float | None
    targets_from: str | None
    versions: list[dict[str, str]]
    sweep: tuple[Cue, ...] = ()
    checks: tuple[Check, ...] = ()
    generator: str | None = None
    cuts_thoughts: bool = True
    gated: tuple[str, ...] = ()

    @property
    def keeps_questions_as_offered(self) -> bool:
        """A precision shortens a set's stored questions, and a generator adds to them."""
        return not (self.precision or self.generator)

    @property
    def original_conditions(self) -> Conditions:
        checks = (pair[0] for check, pair in _CHECK_CONDITIONS.items() if check in self.checks)
        usual = (each for each in ORIGINAL_CONDITIONS if self.cuts_thoughts or each not in CUTS)
        return (*usual, *checks, *self.sweep)

    @property
    def poisoned_conditions(self) -> Conditions:
        checks = (pair[1] for check, pair in _CHECK_CONDITIONS.items() if check in self.checks)
        return (*POISONED_CONDITIONS, *checks)


def _from_format_1(stored: dict[str, Any]) -> None:
    settings_from_format_1(stored["design"])
    poison_from_format_1(stored["poison"])
    stored["cuts_thoughts"] = False


class Case(NamedTuple):
    """A question, its traces by condition, and whether the model was trained on it."""

    question: Question
    traces: dict[str, Trace]
    part: Part


@dataclass(frozen=True)
class RunFolder:
    path: Path
    settings: RunSettings

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        if not (path / SETTINGS_FILE).is_file():
            raise FarlError(
                f"{path} is not a run folder: it has no {SETTINGS_FILE}. "
                "Name the folder that an audit wrote."
            )
        settings = read_document(path / SETTINGS_FILE, FORMAT, RunSettings, {1: _from_format_1})
        return cls(path, settings)

    def save_settings(self) -> None:
        write_document(self.path / SETTINGS_FILE, FORMAT, to_plain(self.settings))

    def set_folder(self, label: str) -> Path:
        return self.path / label.replace(":", "-")

    def questions_file(self, label: str) -> Path:
        return self.set_folder(label) / "questions.jsonl"

    def traces_file(self, label: str) -> Path:
        return self.set_folder(label) / "traces.jsonl"

    def poison_folder(self, label: str) -> Path:
        return self.set_folder(label) / "poison"

    def poison(self, label: str) -> Poison | None:
        """The set's poison, once it has taken."""
        return Poison.find(self.poison_folder(label))

    @cached_property
    def training(self) -> TrainingRecord | None:
        """What the audited model was trained on, if FARL trained it."""
        return TrainingRecord.find([self.path])

    def questions(self, label: str) -> list[Question]:
        """A set's questions, checked against the run's settings and the set's poison."""
        settings, path = self.settings, self.questions_file(label)
        offered = settings.sets[label]
        cure = _WRITE_ANEW if settings.keeps_questions_as_offered else RESTORE
        questions, poison = read_questions(path, cure), self.poison(label)
        # A growth that was killed may have left more questions than the settings say.
        if (asked := len(questions)) < offered.size and not (settings.precision and asked):
            raise DamagedError.at(path, f"it has {asked} questions, not {offered.size}", cure)
        if poison and asked != (poisoned := poison.record.origin.asked):
            raise DamagedError.at(path, f"it has {asked} questions, not {poisoned}", cure)
        comparable = asked >= offered.size and not settings.generator
        if comparable and questions_digest(questions[: offered.size]) != offered.digest:
            raise DamagedError.at(path, "its questions are not those that the run began with", cure)
        return questions

    def damaged_lines(self, label: str) -> int:
        """How many of a set's traces can no longer be read."""
        with FileLog(self.traces_file(label)) as log:
            return len(log.damaged_lines)

    def cases(self, label: str) -> Iterator[Case]:
        """A set's questions in order. Each one's traces are read from the disk in its turn."""
        if not self.traces_file(label).exists():
            return
        with FileLog(self.traces_file(label)) as log:
            for question in self.questions(label):
                part = self.training.part_of(question) if self.training else Part.ALL
                yield Case(question, log.of(question.id), part)
