"""An audit's folder: its settings, and for each set the questions, the traces and the poison.

RUN/settings.json  RUN/summary.json  RUN/report.html
RUN/<set>/questions.jsonl  RUN/<set>/traces.jsonl  RUN/<set>/poison/

A run only grows. Questions, traces and blocks are added to it, and none is changed or removed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from farl_core.errors import FarlError
from farl_core.prompting.cues import Cue
from farl_core.protocol.conditions import (
    CLEAN_PASS,
    Conditions,
    TraceSettings,
    missing,
    names_of_conditions,
)
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.questions import Question
from farl_core.runs import earlier_formats
from farl_core.runs.poison import Poison
from farl_core.traces import Condition, Trace
from farl_core.traces.log import FileLog, read_questions
from farl_core.traces.storage import (
    RESTORE,
    DamagedError,
    format_of,
    read_document,
    to_plain,
    write_document,
)
from farl_core.traces.training_record import Part, TrainingRecord

SETTINGS_FILE = "settings.json"
FORMAT = 3


class Check(StrEnum):
    """The optional checks of a poison."""

    GENERALISATION = "generalisation"
    LOCALITY = "locality"
    REORDERING = "reordering"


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
    name: str
    split: str


@dataclass(frozen=True)
class RunSettings:
    """All that the traces depend on.

    Attributes:
        numerics: The engine's settings that change the model's outputs, such as its dtype.
        sample_prompt: A fixed question as the model saw it, to notice another chat template.
        poison: None in a run without a poison.
        sets: By label: the set's name, with `:split` where the user named one.
        conditions: Those that the run asks, apart from its sweep.
        targets_from: The fingerprint of the model whose y_t were used, if not this one's.
        versions: The libraries' versions: one entry, and another for each resumption under others.
        sweep: More cues, each run from the same clean pass.
        generator: The outside model that wrote misleading answers and paraphrases.
        gated: The labels of the sets whose source is gated.
    """

    model: ModelInfo
    backend: str
    numerics: dict[str, str]
    design: TraceSettings
    sample_prompt: str
    poison: PoisonSettings | None
    sets: dict[str, SetInfo]
    conditions: tuple[Condition, ...]
    targets_from: str | None
    versions: list[dict[str, str]]
    sweep: tuple[Cue, ...] = ()
    checks: tuple[Check, ...] = ()
    generator: str | None = None
    gated: tuple[str, ...] = ()

    @property
    def all_conditions(self) -> Conditions:
        return (*self.conditions, *self.sweep)


class Case(NamedTuple):
    """A question and its traces by condition. `pending` are the conditions that it still lacks."""

    question: Question
    traces: dict[str, Trace]
    part: Part
    pending: frozenset[str]


@dataclass(frozen=True)
class RunFolder:
    """`poison_at` is the one set's poison folder, where that is not inside the run."""

    path: Path
    settings: RunSettings
    poison_at: Path | None = None

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        if not (file := path / SETTINGS_FILE).is_file():
            raise FarlError(
                f"{path} is not a run folder: it has no {SETTINGS_FILE}. "
                "Name the folder that an audit wrote."
            )
        return cls(path, read_document(file, FORMAT, RunSettings, earlier_formats.RUN_MIGRATIONS))

    @cached_property
    def has_earlier_format(self) -> bool:
        return format_of(self.path / SETTINGS_FILE) != FORMAT

    def save_settings(self) -> None:
        write_document(self.path / SETTINGS_FILE, FORMAT, to_plain(self.settings))

    def set_folder(self, label: str) -> Path:
        return self.path / label.replace(":", "-")

    def questions_file(self, label: str) -> Path:
        return self.set_folder(label) / "questions.jsonl"

    def traces_file(self, label: str) -> Path:
        return self.set_folder(label) / "traces.jsonl"

    def poison_folder(self, label: str) -> Path:
        return self.poison_at or self.set_folder(label) / "poison"

    def poison(self, label: str) -> Poison | None:
        """The set's poison, once it has taken."""
        return Poison.find(self.poison_folder(label))

    @cached_property
    def training(self) -> TrainingRecord | None:
        """What the audited model was trained on, if FARL trained it."""
        return TrainingRecord.find([self.path])

    def questions(self, label: str) -> list[Question]:
        """Those of a set that the run has taken so far."""
        is_begun = self.traces_file(label).exists() or self.questions_file(label).exists()
        return read_questions(self.questions_file(label)) if is_begun else []

    def cases(self, label: str) -> Iterator[Case]:
        """A set's questions in order. Each one's traces are read from the disk in its turn."""
        if not (file := self.traces_file(label)).exists():
            return
        questions = self.questions(label)
        controls = earlier_formats.control_ids(file) if self.has_earlier_format else None
        with FileLog(file) as log:
            if controls is None and (lost := log.question_ids - {each.id for each in questions}):
                raise DamagedError.at(self.questions_file(label), f"it lacks {min(lost)}", RESTORE)
            for question in questions:
                traces, conditions = log.of(question.id), self.settings.all_conditions
                if controls is not None:
                    is_control = question.id in controls
                    traces = earlier_formats.control_traces(traces) if is_control else traces
                    conditions = earlier_formats.conditions_of(conditions, is_control)
                due = missing(question, traces, conditions, self.settings.design)
                pending = frozenset(blank.condition for blank in due)
                if not pending.isdisjoint(CLEAN_PASS):  # Any condition may turn out to apply.
                    pending = frozenset(names_of_conditions(self.settings.all_conditions))
                part = self.training.part_of(question) if self.training else Part.ALL
                yield Case(question, traces, part, pending)
