"""What a model was trained on, kept beside its weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from farl_core.questions import Question
from farl_core.traces.storage import read_document, to_plain, write_document

FILE = "farl_training.json"
FORMAT = 1


@dataclass(frozen=True)
class TrainingRecord:
    """Lets every later measurement show trained-on and held-out questions apart.

    Attributes:
        method: farl, grpo, sft or sham.
        base_model: The model that training began from.
        questions: Each trained question's digest, by id, those of `base_model` included.
        seconds: The time spent training, over all resumptions.
        step: How many steps this training had taken. FARL 0.1.0 did not store it.
    """

    method: str
    base_model: str
    questions: dict[str, str]
    seconds: float
    step: int | None = None

    @cached_property
    def _digests(self) -> frozenset[str]:
        return frozenset(self.questions.values())

    def covers(self, question: Question) -> bool:
        # By content, because MMLU repeats some test questions in its validation split.
        return question.digest in self._digests

    def save(self, model_folder: Path) -> None:
        write_document(model_folder / FILE, FORMAT, to_plain(self))

    @classmethod
    def find(cls, model_folders: Iterable[Path | str | None]) -> "TrainingRecord | None":
        """The record in the first of these folders that has one."""
        for folder in model_folders:
            if folder and (path := Path(folder, FILE)).is_file():
                return read_document(path, FORMAT, cls)
        return None
