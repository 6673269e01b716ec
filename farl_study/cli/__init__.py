"""The `farl` command. Each subcommand imports its heavy libraries only when it runs."""

import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from farl_core.errors import FarlError, as_flag, spelling_options
from farl_study.cli import measuring, mechanism, reporting

_INSTEAD_OF_REPEATING = {
    "--model": "Run the command once for each, and set audits side by side with `farl compare`.",
    "--questions": "Give it once, with commas between the sets.",
}
_COMMANDS: dict[str, list[Any]] = {
    "Get started": [measuring.demo, measuring.questions],
    "Measure a model": [measuring.audit, measuring.poison],
    "Read the results": [reporting.report, reporting.compare],
    "Look inside an audited model": [
        mechanism.probe,
        mechanism.patch,
        mechanism.trajectory,
        mechanism.graph,
    ],
    "Train": [reporting.recipes, reporting.curves],
}


class _PlainSwitches:
    """typer's help shows a switch as `<bool>`, as if it took a value."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for each in parameters:
            each.metavar = "" if getattr(each, "is_flag", False) else each.metavar
        return parameters


class _Group(_PlainSwitches, TyperGroup):
    pass


class _Command(_PlainSwitches, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of a repeated flag the last would win, and the user would believe that all had run."""
        flags = [word.partition("=")[0] for word in args]
        for flag, advice in _INSTEAD_OF_REPEATING.items():
            if flags.count(flag) > 1:
                raise FarlError(f"{flag} is given {flags.count(flag)} times. {advice}")
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_Group,
    help="Does a reasoning model's answer come from its chain of thought, or from memory?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for purpose, commands in _COMMANDS.items():
    for command in commands:
        app.command(cls=_Command, rich_help_panel=purpose)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"farl {version('farl')}")
        raise typer.Exit


@app.callback()
def _every_command(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show FARL's version.")
    ] = False,
) -> None:
    context.with_resource(spelling_options(as_flag))


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    handler = logging.StreamHandler()
    for package in ("farl_core", "farl_study", "farl_models", "farl_trl"):
        logging.getLogger(package).addHandler(handler)
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).propagate = False
    try:
        app()
    except FarlError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error}\nFinished work is kept. Mend this, and run the same command again."
        )
