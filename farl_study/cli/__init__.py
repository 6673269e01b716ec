"""The `farl` command. Each subcommand imports its heavy libraries only when it runs."""

import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from farl_core.errors import FarlError, as_flag, spelling_options
from farl_study.cli import measuring, mechanism, questions, recipes, reporting

_CURES_FOR_REPEATS = {
    "--model": "Run the command once for each, and set audits side by side with `farl compare`.",
    "--questions": "Give it once, with commas between the sets.",
}


class _CommandWithoutRepeats(TyperCommand):
    """Of a repeated flag the last would win, and the user would believe that all had run."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [word.partition("=")[0] for word in args]
        for flag, cure in _CURES_FOR_REPEATS.items():
            if flags.count(flag) > 1:
                raise FarlError(f"{flag} is given {flags.count(flag)} times. {cure}")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Does a reasoning model's answer come from its chain of thought, or from memory?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(measuring.audit, measuring.poison, measuring.demo, questions.questions),
    *(reporting.report, reporting.compare, reporting.curves, recipes.recipes),
    *(mechanism.probe, mechanism.patch, mechanism.trajectory, mechanism.graph),
):
    app.command(cls=_CommandWithoutRepeats)(command)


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
