"""Running a `farl` command in this process."""

from typer.testing import CliRunner

from farl_study.cli import app

TINY = "--split train --max-tokens 128"


def run_farl(command, model, out, *flags, questions="chains", limit=16, defaults=TINY):
    """Returns its output. Errors are raised, not printed."""
    given = ["--model", model, "--out", out, "--questions", questions, "--limit", limit]
    arguments = [command, *map(str, given), *defaults.split(), *map(str, flags)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
