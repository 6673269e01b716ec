"""A command's flags, derived from a dataclass of options."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from functools import reduce, wraps
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import typer

Command = Callable[..., None]


def flags_of(options: Any, argument: str | None = None) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` a flag for each option. `argument` is positional."""
    parameters = [_parameter(each, each.name == argument) for each in fields(options)]

    def with_flags(command: Command) -> Command:
        @wraps(command)
        def flagged(**flags: Any) -> None:
            command(**flags)

        flagged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        flagged.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return flagged

    return with_flags


def _parameter(declared: Field[Any], positional: bool) -> inspect.Parameter:
    kind: Any = declared.type
    if isinstance(kind, UnionType):  # What Python takes as a dict is text here.
        kind = reduce(
            operator.or_, (each for each in get_args(kind) if get_origin(each) is not dict)
        )
    about = declared.metadata
    kind_of_flag, panel = (typer.Argument, None) if positional else (typer.Option, about["panel"])
    flag = kind_of_flag(help=about["help"], rich_help_panel=panel, metavar=about["metavar"])
    return inspect.Parameter(
        declared.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if declared.default is MISSING else declared.default,
        annotation=Annotated[kind, flag],
    )
