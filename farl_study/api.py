"""The Python API. The `farl` command is a thin layer on it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError
from farl_core.options import validated
from farl_core.question_sets import CUSTOM
from farl_core.runs.folder import RunFolder
from farl_models.auditing.options import AuditOptions
from farl_study.report import write_report
from farl_study.results.groups import Group
from farl_study.results.run import Run

_PATHS = ("model", "questions", "out", "targets_from")


def audit(
    model: str | Path, questions: str | Path | Iterable[Any], out: str | Path, **options: object
) -> Run:
    """Run every condition on a model, and write its traces, summary and report.

    The same call carries on after an interruption.

    Args:
        model: A hub id or a folder: a full model, or a LoRA adapter.
        questions: Named sets, in a list or with commas between; a file; a hub dataset's id; or
            a `Dataset`, a data frame or a list of `Question`s.
        out: The run folder.
        options: The flags of `farl audit`, such as `limit=100` or `max_tokens=2048`. A
            repeatable flag takes a list.

    Raises:
        FarlError: The input is wrong, or a set got no poison. In that case the other sets are
            finished first, and `open_run(out)` has their rates.
    """
    return Run(audit_and_report(model, questions, out, **options)[0])


def audit_and_report(
    model: str | Path, questions: str | Path | Iterable[Any], out: str | Path, **options: object
) -> tuple[RunFolder, list[Group]]:
    """`audit`, with the report's numbers, so that the command need not read the traces again."""
    data = None
    if isinstance(questions, list | tuple) and all(isinstance(q, str | Path) for q in questions):
        questions = ",".join(map(str, questions))
    elif not isinstance(questions, str | Path):
        questions, data = CUSTOM, questions
    given = {"model": model, "questions": questions, "out": out} | options
    checked = validated(AuditOptions, given | {name: _expanded(given.get(name)) for name in _PATHS})

    from farl_models.auditing.audit import run_audit  # It imports torch.

    run, failures = run_audit(checked, data=data)
    groups = write_report(run)
    if failures:
        raise FarlError("\n".join([*failures, f"All other figures are in {run.path}."]))
    return run, groups


def open_run(path: str | Path) -> Run:
    """The run in a folder that `audit` wrote. It may be unfinished, or still running."""
    return Run(RunFolder.open(Path(path).expanduser()))


def _expanded(path: object) -> object:
    """No shell has expanded `~` here. As text, since a `Path` would lose the `./` of a name."""
    return os.path.expanduser(path) if isinstance(path, str | Path) else path  # noqa: PTH111
