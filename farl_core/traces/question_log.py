"""Questions as a JSON Lines file, frozen beside the traces that refer to them."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from farl_core.questions import Question
from farl_core.traces.storage import from_json, replacing, to_line


def write_questions(path: Path, questions: Iterable[Question]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(map(to_line, questions))


def read_questions(path: Path) -> Iterator[Question]:
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                yield from_json(Question, line, f"Line {number} of {path}")


def questions_digest(questions: Iterable[Question]) -> str:
    """Differs when a question, its answer or the order does."""
    digest = hashlib.sha256()
    for question in questions:
        digest.update(to_line(question))
    return digest.hexdigest()[:16]
