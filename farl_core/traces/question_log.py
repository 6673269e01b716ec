"""Questions as a JSON Lines file, kept beside the traces that refer to them."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from farl_core.questions import Question
from farl_core.traces.storage import RESTORE, DamagedError, from_json, replacing, to_line


def write_questions(path: Path, questions: Iterable[Question]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(map(to_line, questions))


def read_questions(path: Path) -> list[Question]:
    if not path.is_file():
        raise DamagedError.at(path, "it is missing", RESTORE)
    with path.open("rb") as file:
        lines = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
        return [from_json(Question, line, f"Line {number} of {path}") for number, line in lines]


def questions_digest(questions: Iterable[Question]) -> str:
    """Differs when a question, its answer or the order does."""
    digest = hashlib.sha256()
    for question in questions:
        digest.update(to_line(replace(question, row=None)))
    return digest.hexdigest()[:16]
