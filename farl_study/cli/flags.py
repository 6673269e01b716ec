"""A command's flags, derived from its settings."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from functools import reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import typer

from farl_core.options import Option, options_of

Command = Callable[..., None]


def flags_of(settings: type, argument: str | None = None) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` a flag for each option. `argument` is positional.

    A flag that the user leaves out arrives as None, since some defaults depend on other flags.
    """
    parameters = [_parameter(each, each.name == argument) for each in options_of(settings)]

    def with_flags(command: Command) -> Command:
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return with_flags


def _parameter(option: Option, positional: bool) -> inspect.Parameter:
    kind: Any = option.field.type
    if isinstance(kind, UnionType):  # What Python takes as a dict is text here.
        kind = reduce(or_, (each for each in get_args(kind) if get_origin(each) is not dict))
    about, default = option.field.metadata, option.field.default
    text = about["help"]
    if default not in (MISSING, None) and kind is not bool:
        text += f" Default: {default}."
    kind_of_flag, panel = (typer.Argument, None) if positional else (typer.Option, about["panel"])
    flag = kind_of_flag(
        help=text, rich_help_panel=panel, metavar=about["metavar"], show_default=False
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else None,
        annotation=Annotated[kind, flag],
    )
