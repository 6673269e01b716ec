"""What every format is read into, the limits on it, and how a fault in it is told."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

MAX_ROWS = 1_000_000
MAX_CHOICES = 26


class BadInputError(Exception):
    """A fault in the questions, told without the file's name, which the reader adds."""

    def __init__(self, problem: str, place: str | None = None) -> None:
        super().__init__(problem)
        self.place = place


class SourceRecord(NamedTuple):
    """A table's row or a JSON object. `place` is where an editor shows it, such as `line 7`."""

    place: str
    names: tuple[str, ...]
    cells: Sequence[Any]


def check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise BadInputError(f"it has more than {MAX_ROWS:,} rows, the limit. Save a sample.")


def quote(value: object, width: int = 60) -> str:
    """The user's text for a message: short, and with control codes escaped."""
    shown = repr(value)
    return shown if len(shown) <= width else f"{shown[:width]}..."


def listed(names: Iterable[str]) -> str:
    shown = [quote(name, 30) for name in names if name.strip()]
    return ", ".join(shown[:30]) + (", ..." if len(shown) > 30 else "")
