"""Where traces are kept: in memory, or in a JSON Lines file that survives a kill."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, Self

from farl_core.traces.append_log import AppendLog
from farl_core.traces.trace import Trace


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
