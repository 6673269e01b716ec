"""Counting an engine's work, and showing it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm.auto import tqdm


@dataclass
class Meter:
    """The tokens that an engine has read of prompts, and written. It counts while it works.

    The transformers engine also counts its forward passes as `steps`, and the `rows` in them.
    """

    read: int = 0
    written: int = 0
    steps: int = 0
    rows: int = 0
    on_count: Callable[[], object] = lambda: None

    def count(self, read: int = 0, written: int = 0, rows: int = 0) -> None:
        self.read += read
        self.written += written
        self.steps += rows > 0
        self.rows += rows
        self.on_count()

    @property
    def mean_rows(self) -> float:
        return self.rows / max(self.steps, 1)


@contextmanager
def progress_bar(label: str | None, traces: int, meter: Meter) -> Iterator[tqdm]:
    """A bar of traces, with the tokens so far, which move while no thought has yet ended."""
    start, listener = meter.written, meter.on_count
    with tqdm(
        desc=label,
        total=traces,
        unit="trace",
        miniters=0,
        smoothing=0,
        disable=not (label and traces),
    ) as bar:

        def show_tokens() -> None:
            bar.set_postfix_str(f"{meter.written - start:,} tokens written", refresh=False)
            bar.update(0)

        meter.on_count = listener if bar.disable else show_tokens
        try:
            yield bar
        finally:
            meter.on_count = listener
