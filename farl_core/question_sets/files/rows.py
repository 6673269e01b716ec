"""What every format is read into, and the limits on it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

MAX_ROWS = 1_000_000
MAX_CHOICES = 26


class BadInputError(Exception):
    """A fault in the questions, told without the file's name, which the reader adds."""

    def __init__(self, problem: str, place: str | None = None) -> None:
        super().__init__(problem)
        self.place = place


class Row(NamedTuple):
    """`place` is where the user's editor shows the row, such as `line 7`."""

    place: str
    names: tuple[str, ...]
    values: Sequence[Any]

    @classmethod
    def from_record(cls, place: str, record: object) -> "Row":
        if not isinstance(record, dict):
            raise BadInputError(
                f'expected an object with "question" and "answer", not {quote(record)}.', place
            )
        nested = record.get("question")
        if isinstance(nested, Mapping):  # ARC's own files keep the stem and the choices in here.
            record = {**record, **{f"question.{key}": value for key, value in nested.items()}}
            del record["question"]
        return cls(place, tuple(record), tuple(record.values()))


def check_size(count: int) -> None:
    if count > MAX_ROWS:
        raise BadInputError(
            f"it has more than {MAX_ROWS:,} rows, which is the limit. Save a sample of them."
        )


def check_count(rows: Iterable[object]) -> None:
    """Counting is much quicker than reading, so a file past the limit is refused early."""
    check_size(sum(1 for _ in islice(rows, MAX_ROWS + 1)))


def quote(value: object, width: int = 60) -> str:
    """The user's text for a message: short, and with control codes escaped."""
    shown = repr(value)
    return shown if len(shown) <= width else f"{shown[:width]}..."
