"""Settings are nested dataclasses. Flags, `--metadata` keys and keywords all derive from them."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, field, fields, is_dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from farl_core.errors import FarlError, option

T = TypeVar("T")


def declared(
    panel: str, text: str, default: object = MISSING, metavar: str | None = None, name: str = ""
) -> Any:
    """A field that users can set, by `name` or else by the field's own name.

    `--help` shows `text` under the heading `panel`.
    """
    about = {"help": text, "panel": panel, "metavar": metavar, "name": name}
    return field(default=default, metadata=about)


class Option(NamedTuple):
    """`path` holds the attribute names that lead from the outermost settings to the field."""

    name: str
    path: tuple[str, ...]
    field: Field[Any]


def options_of(kind: Any) -> Iterator[Option]:
    for each in fields(kind):
        if each.metadata:
            yield Option(each.metadata["name"] or each.name, (each.name,), each)
        elif is_dataclass(each.type):
            for inner in options_of(each.type):
                yield inner._replace(path=(each.name, *inner.path))


def names_of(kind: Any) -> list[str]:
    return [each.name for each in options_of(kind)]


def as_keywords(settings: object) -> dict[str, Any]:
    """The keywords from which `validated` builds these settings again."""
    return {each.name: reduce(getattr, each.path, settings) for each in options_of(settings)}


def validated(kind: type[T], given: Mapping[str, object]) -> T:
    """Settings from flat keywords. None means the default, and a wrong name or type is refused."""
    names = {each.path: each.name for each in options_of(kind)}
    for name in given.keys() - names.values():
        close = difflib.get_close_matches(name.lower(), names.values(), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {names_of(kind)}."
        raise FarlError(f"There is no option {name!r}. {hint}")

    nested: dict[str, Any] = {}
    for (*groups, last), name in names.items():
        group = reduce(lambda outer, inner: outer.setdefault(inner, {}), groups, nested)
        if given.get(name) is not None:
            group[last] = given[name]
    try:
        return TypeAdapter(kind).validate_python(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        name = next(names[path] for path in names if problem["loc"][: len(path)] == path)
        raise FarlError(
            f"The option {option(name)} is {given.get(name)!r}. {problem['msg']}."
        ) from error
