"""Where traces are kept: in memory, or in a JSON Lines file that survives a kill."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, Self

from farl_core.errors import FarlError
from farl_core.storage import from_json, to_line
from farl_core.traces import Trace

_SYNC_SECONDS = 5


class TraceLog(Protocol):
    def add(self, trace: Trace) -> None: ...

    def of(self, question_id: str) -> dict[str, Trace]:
        """A question's traces so far, by condition."""
        ...


class MemoryLog:
    def __init__(self, traces: Iterable[Trace] = ()) -> None:
        self._traces: defaultdict[str, dict[str, Trace]] = defaultdict(dict)
        for trace in traces:
            self.add(trace)

    def add(self, trace: Trace) -> None:
        self._traces[trace.question_id][trace.condition] = trace

    def of(self, question_id: str) -> dict[str, Trace]:
        return dict(self._traces.get(question_id, {}))


class FileLog:
    """An append-only file of traces. Only their offsets stay in memory.

    A last line without its newline is what a kill or a full disk left. Readers pass over it, and
    a writer removes it.
    """

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        self.path = path
        self._offsets: defaultdict[str, list[int]] = defaultdict(list)
        self._end = 0
        self._synced_at = time.monotonic()
        if writable:
            path.touch()
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if line.endswith(b"\n"):
                    if line.strip():
                        trace = from_json(Trace, line, f"Line {number} of {path}")
                        self._offsets[trace.question_id].append(self._end)
                    self._end += len(line)
        if writable:
            os.truncate(path, self._end)
        # Two handles, because a write would move the position under the reader's buffer.
        self._reader = path.open("rb")
        self._writer = path.open("ab" if writable else "rb", buffering=0)

    def add(self, trace: Trace) -> None:
        line = to_line(trace)
        try:
            unwritten = memoryview(line)
            while unwritten:  # Unbuffered, so that the trace outlives this process from here on.
                unwritten = unwritten[os.write(self._writer.fileno(), unwritten) :]
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                os.fsync(self._writer.fileno())
                self._synced_at = time.monotonic()
        except OSError as error:
            raise FarlError(
                f"Could not write to {self.path}: {error.strerror}. Finished traces are safe: "
                "make room, and run the same command to carry on."
            ) from error
        self._offsets[trace.question_id].append(self._end)
        self._end += len(line)

    def of(self, question_id: str) -> dict[str, Trace]:
        traces = {}
        for offset in self._offsets.get(question_id, ()):
            self._reader.seek(offset)
            trace = from_json(Trace, self._reader.readline(), self.path)
            traces[trace.condition] = trace
        return traces

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        self._writer.close()
