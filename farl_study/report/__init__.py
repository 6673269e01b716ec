"""`farl report`: a run's summary and its page, rebuilt from the traces with no model."""

from pathlib import Path

from filelock import FileLock

from farl_core.runs.folder import RunFolder
from farl_core.traces.storage import replacing
from farl_study.report.browser import MAX_QUESTIONS
from farl_study.report.outputs import check_is_folder, write_outputs
from farl_study.results.groups import Group, groups_of
from farl_study.results.summary import summarize_run, write_summary

REPORT_FILE = "report.html"


def write_report(
    run: RunFolder, *, max_questions: int = MAX_QUESTIONS, export: Path | None = None
) -> list[Group]:
    """Write summary.json and report.html, and return the numbers that they show.

    Args:
        run: It may be unfinished, or still running.
        max_questions: How many questions the trace browser holds. The rates use all of them.
        export: A folder for the figures as PDF and SVG, and the tables as CSV.
    """
    from farl_study.report.sections import report_page  # Matplotlib is slow to import.

    if export:
        check_is_folder(export)
    # Not the audit's lock, so that a running audit can be looked at. Two writers take turns.
    with FileLock(run.path / ".report.lock"):
        sets = summarize_run(run)
        write_summary(run, sets)
        groups = groups_of(sets)
        page = report_page(run, groups, max_questions)
        with replacing(run.path / REPORT_FILE) as partial, partial.open("wb") as file:
            file.writelines(piece.encode() for piece in page.html())
    if export:
        write_outputs(export, page.exports())
    return groups
