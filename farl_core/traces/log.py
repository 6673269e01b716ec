"""The JSON Lines files of traces and of questions, which survive a kill."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Generic, Self, TypeAlias, TypeVar

from farl_core.questions import Question
from farl_core.traces import Trace
from farl_core.traces.storage import RESTORE, DamagedError, from_json, replacing, to_line, writing

T = TypeVar("T")
_SYNC_SECONDS = 5


class AppendLog(Generic[T]):
    """Records of one dataclass.

    A last line without its newline is what a kill or a full disk left. Readers pass over it, and
    a writer removes it. Any other line that cannot be read is an error, whose `advice` is
    by default to have the line made again.
    """

    def __init__(
        self, path: Path, kind: type[T], *, writable: bool = False, advice: str = ""
    ) -> None:
        self.path = path
        self._kind = kind
        self._advice = advice
        self._synced_at = time.monotonic()
        if writable:
            with writing(path), path.open("ab+") as file:
                file.seek(0)
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        elif not path.is_file():
            raise DamagedError.at(path, "it is missing", RESTORE)
        # Two handles, because a write would move the position under the reader's buffer.
        self._reader = path.open("rb")
        self._writer = path.open("ab" if writable else "rb", buffering=0)

    def add(self, record: T) -> int:
        """Returns the record's offset."""
        offset = self._writer.tell()
        with writing(self.path):
            unwritten = memoryview(to_line(record))
            while unwritten:  # Unbuffered, so that the record outlives this process from here on.
                unwritten = unwritten[os.write(self._writer.fileno(), unwritten) :]
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                os.fsync(self._writer.fileno())
                self._synced_at = time.monotonic()
        return offset

    def records(self) -> Iterator[tuple[int, T]]:
        """Each whole record, with its offset."""
        offset = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if line.endswith(b"\n") and line.strip():
                    where = f"Line {number} of {self.path}"
                    advice = self._advice or _how_to_go_on(line)
                    yield offset, from_json(self._kind, line, where, advice)
                offset += len(line)

    def at(self, offset: int) -> T:
        self._reader.seek(offset)
        return from_json(self._kind, self._reader.readline(), self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        self._writer.close()


def _how_to_go_on(line: bytes) -> str:
    """A question's later traces rest on its earlier ones, so all of them must be made again."""
    found = re.match(rb'\W*question_id\W+([^"]+)"', line)
    lines = f"every line of the question {found[1].decode(errors='replace')}" if found else "it"
    return f"Restore the file from a copy, or delete {lines} and run the same command again."


class MemoryLog:
    def __init__(self, traces: Iterable[Trace] = ()) -> None:
        self._traces: defaultdict[str, dict[str, Trace]] = defaultdict(dict)
        for trace in traces:
            self.add(trace)

    def add(self, trace: Trace) -> None:
        self._traces[trace.question_id][trace.condition] = trace

    def of(self, question_id: str) -> dict[str, Trace]:
        """A question's traces so far, by condition."""
        return dict(self._traces.get(question_id, {}))


class FileLog:
    """Only the traces' offsets stay in memory."""

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self._file = AppendLog(path, Trace, writable=writable)
        self._offsets: defaultdict[str, list[int]] = defaultdict(list)
        for offset, trace in self._file.records():
            self._offsets[trace.question_id].append(offset)
        self.question_ids = self._offsets.keys()

    def add(self, trace: Trace) -> None:
        self._offsets[trace.question_id].append(self._file.add(trace))

    def of(self, question_id: str) -> dict[str, Trace]:
        traces = map(self._file.at, self._offsets.get(question_id, ()))
        return {trace.condition: trace for trace in traces}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.__exit__()


TraceLog: TypeAlias = MemoryLog | FileLog


def write_questions(path: Path, questions: Iterable[Question]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(map(to_line, questions))


def read_questions(path: Path) -> list[Question]:
    if not path.is_file():
        raise DamagedError.at(path, "it is missing", RESTORE)
    with path.open("rb") as file:
        lines = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
        return [from_json(Question, line, f"Line {number} of {path}") for number, line in lines]
