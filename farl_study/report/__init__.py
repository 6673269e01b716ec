"""`farl report`: a run's summary and its page, rebuilt from the traces with no model."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from farl_core.errors import FarlError, option
from farl_core.question_sets.named import is_gated
from farl_core.runs.folder import RunFolder
from farl_core.traces.storage import read_document, replacing, to_plain, write_document
from farl_study.report.browser import MAX_QUESTIONS
from farl_study.report.csv_files import traces_csv
from farl_study.report.outputs import check_is_folder, write_outputs
from farl_study.results.groups import Group, groups_of
from farl_study.results.summary import summarize_run, write_summary

REPORT_FILE = "report.html"
_CHOICES_FILE = "report.json"
FORMAT = 1


@dataclass(frozen=True)
class _Choices:
    """What a user asked of the page. An audit or an analysis that rebuilds it keeps to that."""

    max_questions: int = MAX_QUESTIONS


def is_writable(run: RunFolder) -> bool:
    return os.access(run.path, os.W_OK)


def write_report(
    run: RunFolder,
    *,
    max_questions: int | None = None,
    show_gated: bool = False,
    export: Path | None = None,
) -> list[Group]:
    """Write summary.json and report.html, and return the numbers that they show.

    Args:
        run: It may be unfinished, or still running. A read-only one gets its page in `export`.
        max_questions: How many questions the trace browser holds, from now on. The rates use all
            of them. With 0, the exported traces have no text either.
        show_gated: Show the text of gated sets too, this once.
        export: A folder for the figures, the tables and the traces.
    """
    from farl_study.report.sections import report_page  # Matplotlib is slow to import.

    writable = is_writable(run)
    if export:
        check_is_folder(export)
    elif not writable:
        raise FarlError(
            f"{run.path} is read-only. Name a folder for its report with {option('export')}."
        )
    # Not the audit's lock, so that a running audit can be looked at. Two writers take turns.
    with FileLock(run.path / ".report.lock") if writable else nullcontext():
        most = _choices(run, max_questions).max_questions
        gated = [] if show_gated else _gated_sets(run)
        sets = summarize_run(run)
        groups = groups_of(sets)
        page = report_page(run, groups, most, gated)
        html = map(str.encode, page.html())
        if writable:
            write_summary(run, sets)
            with replacing(run.path / REPORT_FILE) as partial, partial.open("wb") as file:
                file.writelines(html)
    if export:
        files: dict[str, bytes | Iterable[bytes]] = {
            **page.exports(),
            "traces.csv": traces_csv(run, gated if most else run.settings.sets),
        }
        write_outputs(export, files if writable else files | {REPORT_FILE: html})
    return groups


def _gated_sets(run: RunFolder) -> list[str]:
    """An earlier release recorded none, so a set's name counts too."""
    return [each for each in run.settings.sets if each in run.settings.gated or is_gated(each)]


def _choices(run: RunFolder, max_questions: int | None) -> _Choices:
    path = run.path / _CHOICES_FILE
    if max_questions is None:
        return read_document(path, FORMAT, _Choices) if path.exists() else _Choices()
    choices = _Choices(max_questions)
    if is_writable(run):
        write_document(path, FORMAT, to_plain(choices))
    return choices
