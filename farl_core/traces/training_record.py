"""What a model was trained on, kept beside its weights."""

import base64
import zlib
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from farl_core.questions import PROMPT_ID_PREFIX, Question
from farl_core.traces.phrases import PhraseIndex, hashed_row
from farl_core.traces.storage import RESTORE, DamagedError, read_document, to_plain, write_document

FILE = "farl_training.json"
FORMAT = 2


class Part(StrEnum):
    """Whether the model was trained on a question. Without a training record, it is `ALL`."""

    ALL = "all"
    TRAINED_ON = "trained-on"
    POSSIBLY_TRAINED_ON = "possibly trained-on"  # The record cannot tell.
    HELD_OUT = "held-out"

    @classmethod
    def apart(cls, present: Collection["Part"]) -> list["Part"]:
        """The parts that get their own figures beside a set's: none, if all of it is held out."""
        trained = cls.TRAINED_ON in present or cls.POSSIBLY_TRAINED_ON in present
        return [part for part in cls if part in present] if trained else []

    def of_set(self, label: str) -> str:
        return label if self is Part.ALL else f"{label} ({self})"


@dataclass(frozen=True)
class TrainingRecord:
    """Lets every later measurement show trained-on and held-out questions apart.

    Attributes:
        method: farl, grpo, sft or sham.
        base_model: The model that training began from.
        questions: The digest of each trained question or prompt, by id, `base_model`'s included.
        seconds: The time spent training, over all resumptions.
        step: How many steps this training had taken, if that was stored.
        phrases: The hashes of their phrases, compressed, in Base64.
        searchable: False if some prompts have no phrases here, so that nothing can be ruled out.
    """

    method: str
    base_model: str
    questions: dict[str, str]
    seconds: float
    step: int | None = None
    phrases: str = field(default="", repr=False)
    searchable: bool = True

    def part_of(self, question: Question) -> Part:
        """By content and not by id, since MMLU repeats test questions in its validation split."""
        if question.digest in self._digests or self._index.contains(question):
            return Part.TRAINED_ON
        if not self.searchable or self._index.resembles(question, self._has_prompts):
            return Part.POSSIBLY_TRAINED_ON
        return Part.HELD_OUT

    @cached_property
    def _digests(self) -> frozenset[str]:
        return frozenset(self.questions.values())

    @cached_property
    def _has_prompts(self) -> bool:
        return any(name.startswith(PROMPT_ID_PREFIX) for name in self.questions)

    @cached_property
    def _index(self) -> PhraseIndex:
        return PhraseIndex(np.frombuffer(_unpacked(self.phrases), np.uint64))

    def save(self, model_folder: Path) -> None:
        write_document(model_folder / FILE, FORMAT, to_plain(self))

    @classmethod
    def read(cls, model_folder: Path) -> "TrainingRecord":
        return read_document(model_folder / FILE, FORMAT, cls, {1: _from_format_1})

    @classmethod
    def find(cls, model_folders: Iterable[Path | str | None]) -> "TrainingRecord | None":
        """The record in the first of these folders that has one."""
        for folder in model_folders:
            if folder and Path(folder, FILE).is_file():
                return cls.read(Path(folder))
        return None


class TrainedQuestions:
    """The questions and prompts that a training has met so far, on top of an earlier record's."""

    def __init__(self, earlier: TrainingRecord | None = None) -> None:
        self._questions = dict(earlier.questions) if earlier else {}
        self._hashes = array("Q", _unpacked(earlier.phrases) if earlier else b"")
        self._searchable = earlier.searchable if earlier else True

    def add(self, questions: Iterable[Question]) -> None:
        for question in questions:
            name, digest = question.id, question.digest
            if self._questions.get(name, digest) != digest:  # Two files may use the same ids.
                name = f"{name}/{digest}"
            if name not in self._questions:
                self._questions[name] = digest
                self._hashes.extend(hashed_row(question))

    def record(
        self, method: str, base_model: str, seconds: float, step: int | None = None
    ) -> TrainingRecord:
        phrases = base64.b64encode(zlib.compress(self._hashes, level=1)).decode()
        questions = dict(self._questions)
        return TrainingRecord(
            method, base_model, questions, seconds, step, phrases, self._searchable
        )


def _unpacked(phrases: str) -> bytes:
    try:
        return zlib.decompress(base64.b64decode(phrases)) if phrases else b""
    except (ValueError, zlib.error) as error:
        raise DamagedError.at(FILE, f"phrases: {error}", RESTORE) from error


def _from_format_1(stored: dict[str, Any]) -> None:
    """Format 1 has only a digest of a user's whole prompt, and nothing if the row had no answer."""
    names = stored["questions"]
    has_prompts = any(name.startswith(PROMPT_ID_PREFIX) for name in names)
    stored["searchable"] = bool(names) and not has_prompts
