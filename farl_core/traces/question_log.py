"""Questions as a JSON Lines file, frozen beside the traces that refer to them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from farl_core.questions import Question
from farl_core.traces.storage import RESTORE, DamagedError, from_json, replacing, to_line


@dataclass(frozen=True)
class _Stamp:
    """Each line holds the digest of all. A digest in another file could not change in one step.

    Files of 0.1.0 have none.
    """

    file_digest: str | None = None


def write_questions(path: Path, questions: Iterable[Question]) -> None:
    questions = list(questions)
    stamp = b"," + to_line(_Stamp(questions_digest(questions))).removeprefix(b"{")
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(to_line(each).removesuffix(b"}\n") + stamp for each in questions)


def read_questions(path: Path, cure: str = RESTORE) -> list[Question]:
    """The questions as they were written. A file that was cut or edited since is refused."""
    if not path.is_file():
        raise DamagedError.at(path, "it is missing", cure)
    questions, stamps = [], set()
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                where = f"Line {number} of {path}"
                questions.append(from_json(Question, line, where, cure))
                stamps.add(from_json(_Stamp, line, where, cure).file_digest)
    repeats = len({question.id for question in questions}) < len(questions)
    if repeats or stamps not in (set(), {None}, {questions_digest(questions)}):
        raise DamagedError.at(path, "it was shortened or edited after FARL wrote it", cure)
    return questions


def questions_digest(questions: Iterable[Question]) -> str:
    """Differs when a question, its answer or the order does."""
    digest = hashlib.sha256()
    for question in questions:
        digest.update(to_line(replace(question, row=None)))
    return digest.hexdigest()[:16]
