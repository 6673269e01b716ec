"""Calls that wait on a network, made beside the main thread."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

K = TypeVar("K")


class Background(AbstractContextManager["Background[K]"], Generic[K]):
    """Runs a few calls at a time. Leaving the block abandons the others.

    Python waits at exit for a `ThreadPoolExecutor`, so Ctrl-C could not end a call that hangs.
    It does not wait for a `ThreadPool`.
    """

    def __init__(self, at_once: int) -> None:
        self.pending = 0
        self._at_once = at_once
        self._pool: ThreadPool | None = None
        self._ended: SimpleQueue[tuple[K, Any] | BaseException] = SimpleQueue()

    def start(self, key: K, call: Callable[[], object]) -> None:
        self._pool = self._pool or ThreadPool(self._at_once)
        self._pool.apply_async(lambda: (key, call()), (), {}, self._ended.put, self._ended.put)
        self.pending += 1

    def next_result(self) -> tuple[K, Any]:
        """Wait for a call to end. Gives its key and result, or raises its error."""
        ended = self._ended.get()
        self.pending -= 1
        if isinstance(ended, BaseException):
            raise ended
        return ended

    def results_so_far(self) -> Iterator[tuple[K, Any]]:
        while not self._ended.empty():
            yield self.next_result()

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.terminate()
