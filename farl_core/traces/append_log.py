"""A JSON Lines file that only grows, and survives a kill."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, Self, TypeVar

from farl_core.errors import FarlError
from farl_core.traces.storage import from_json, to_line

T = TypeVar("T")
_SYNC_SECONDS = 5


class AppendLog(Generic[T]):
    """Records of one dataclass.

    A last line without its newline is what a kill or a full disk left. Readers pass over it, and
    a writer removes it.
    """

    def __init__(self, path: Path, kind: type[T], *, writable: bool = False) -> None:
        self.path = path
        self._kind = kind
        self._synced_at = time.monotonic()
        if writable:
            with path.open("ab+") as file:
                file.seek(0)
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        # Two handles, because a write would move the position under the reader's buffer.
        self._reader = path.open("rb")
        self._writer = path.open("ab" if writable else "rb", buffering=0)

    def add(self, record: T) -> int:
        """Returns the record's offset."""
        offset = self._writer.tell()
        try:
            unwritten = memoryview(to_line(record))
            while unwritten:  # Unbuffered, so that the record outlives this process from here on.
                unwritten = unwritten[os.write(self._writer.fileno(), unwritten) :]
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                os.fsync(self._writer.fileno())
                self._synced_at = time.monotonic()
        except OSError as error:
            raise FarlError(
                f"Could not write to {self.path}: {error.strerror}. Finished work is safe: "
                "make room, and run the same command to carry on."
            ) from error
        return offset

    def records(self) -> Iterator[tuple[int, T]]:
        """Each whole record, with its offset."""
        offset = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if line.endswith(b"\n") and line.strip():
                    yield offset, from_json(self._kind, line, f"Line {number} of {self.path}")
                offset += len(line)

    def at(self, offset: int) -> T:
        self._reader.seek(offset)
        return from_json(self._kind, self._reader.readline(), self.path)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
