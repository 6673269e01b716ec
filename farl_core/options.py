"""How an option is declared, once. Flags, `--metadata` keys and keywords all derive from that."""

import difflib
from collections.abc import Mapping
from dataclasses import MISSING, field, fields
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from farl_core.errors import FarlError, option

T = TypeVar("T")


def declared(panel: str, text: str, default: object = MISSING, metavar: str | None = None) -> Any:
    """A field of a dataclass of options. `--help` shows `text` under the heading `panel`."""
    return field(default=default, metadata={"help": text, "panel": panel, "metavar": metavar})


def names_of(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]


def part_of(options: object, kind: type[T]) -> T:
    """Those of the options that their class inherits from `kind`."""
    return kind(**{name: getattr(options, name) for name in names_of(kind)})


def validated(kind: type[T], given: Mapping[str, object]) -> T:
    """Options from values of any origin. A wrong name or type is refused."""
    for name in given.keys() - names_of(kind):
        close = difflib.get_close_matches(name.lower(), names_of(kind), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {names_of(kind)}."
        raise FarlError(f"There is no option {name!r}. {hint}")
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise FarlError(
            f"The option {option(name)} is {given.get(name)!r}. {problem['msg']}."
        ) from error
