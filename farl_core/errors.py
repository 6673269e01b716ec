"""The error that users are meant to read, and how its message names an option."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

# From an option's name and its value, or None for the name alone, to what a user would type.
Spelling: TypeAlias = Callable[[str, object], str]


class FarlError(Exception):
    """A problem that the user can fix. Its message names the cause and what to do."""


def as_keyword(name: str, value: object) -> str:
    return name if value is None else f"{name}={value!r}"


def as_flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        name, value = name if value else f"no_{name}", None
    if isinstance(value, Mapping):
        value = ",".join(f"{key}={each}" for key, each in value.items())
    words = value if isinstance(value, tuple) else () if value is None else (value,)
    return shlex.join([f"--{name.replace('_', '-')}", *map(str, words)])


_spelling: ContextVar[Spelling] = ContextVar("spelling", default=as_keyword)


def option(name: str, value: object = None) -> str:
    """An option as it is typed in the interface that the user called: Python's, by default."""
    return _spelling.get()(name, value)


@contextmanager
def spelling_options(spelling: Spelling) -> Iterator[None]:
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)
