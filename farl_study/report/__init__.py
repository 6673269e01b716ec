"""`farl report`: a run's summary, page and exports, rebuilt from the traces with no model."""

import hashlib
import os
from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path

from filelock import FileLock

from farl_core.errors import FarlError, option
from farl_core.question_sets.named import is_gated
from farl_core.runs.folder import RunFolder
from farl_core.traces.storage import read_document, replacing, write_document
from farl_study.report.browser import MAX_QUESTIONS, Browser
from farl_study.results.groups import Group, groups_of, summarize_set, write_summary
from farl_study.results.run import TRACE_COLUMNS, trace_rows

_CHECKSUMS_FILE = ".farl-outputs.json"
FORMAT = 1
REPORT_FILE = "report.html"
_CHOICES_FILE = "report.json"
# Every other column of traces.csv may quote a question or its answer.
_WITHOUT_TEXT = {
    *("set", "split", "question_id", "condition", "outcome", "eligible", "control", "block"),
    *("empty_thought", "finished", "tokens", "budget", "read_from", "conclusion_from", "recall"),
}


def write_outputs(folder: Path, files: Mapping[str, bytes | Iterable[bytes]]) -> None:
    """Write all the files, by name, or none: only FARL's own, unedited files are replaced."""
    if folder.is_file():
        raise FarlError(f"{folder} is a file. Name a folder for the outputs.")
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / _CHECKSUMS_FILE
    ours = read_document(record, FORMAT, dict)["written"] if record.exists() else {}
    with ExitStack() as replacements:
        for name, content in files.items():
            path = folder / name
            partial = replacements.enter_context(replacing(path))
            with partial.open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
            new = _checksum(partial)
            old = _checksum(path) if path.exists() else new
            if old not in (new, *ours.get(name, ())):
                raise FarlError(
                    f"{path} is not as FARL wrote it, so nothing was changed. Move that file away, "
                    "or choose another folder."
                )
            ours[name] = [old, new]  # A kill may leave either version.
        write_document(record, FORMAT, {"written": ours})


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_writable(run: RunFolder) -> bool:
    return os.access(run.path, os.W_OK)


def write_report(
    run: RunFolder,
    *,
    max_questions: int | None = None,
    show_gated: bool = False,
    export: Path | None = None,
) -> list[Group]:
    """Write summary.json and report.html from one reading of the traces, and return their numbers.

    Args:
        run: It may be unfinished, or still running. A read-only one gets its page in `export`.
        max_questions: How many questions the trace browser holds, from now on. The rates use all
            of them. With 0, the exported traces have no text either.
        show_gated: Show the text of gated sets too, this once.
        export: A folder for the figures, the tables and the traces.
    """
    from farl_study.report.sections import report_page  # Matplotlib is slow to import.

    writable, labels = is_writable(run), run.settings.sets
    if not (writable or export):
        raise FarlError(
            f"{run.path} is read-only. Name a folder for its report with {option('export')}."
        )
    gated = [] if show_gated else [e for e in labels if e in run.settings.gated or is_gated(e)]
    # Not the audit's lock, so that a running audit can be looked at. Two writers take turns.
    with FileLock(run.path / ".report.lock") if writable else nullcontext():
        most = _remembered(run, max_questions)
        browser = Browser(run, most, gated)
        sets = [summarize_set(run, label, browser.add) for label in labels]
        groups = groups_of(sets)
        page = report_page(run, groups, browser)
        html = map(str.encode, page.html())
        if writable:
            write_summary(run, sets)
            with replacing(run.path / REPORT_FILE) as partial, partial.open("wb") as file:
                file.writelines(html)
    if export:
        files: dict[str, bytes | Iterable[bytes]] = {**page.exports()}
        files["traces.csv"] = _traces_csv(run, withheld=gated if most else labels)
        write_outputs(export, files if writable else files | {REPORT_FILE: html})
    return groups


def _remembered(run: RunFolder, max_questions: int | None) -> int:
    """The user's last choice, to which an audit or an analysis keeps when it rebuilds the page."""
    path = run.path / _CHOICES_FILE
    if max_questions is None:
        stored = read_document(path, FORMAT, dict[str, int]) if path.exists() else {}
        return stored.get("max_questions", MAX_QUESTIONS)
    if is_writable(run):
        write_document(path, FORMAT, {"max_questions": max_questions})
    return max_questions


def _traces_csv(run: RunFolder, withheld: Collection[str]) -> Iterator[bytes]:
    """Row by row, since they may not fit in memory. The `withheld` sets' rows have no text."""
    from farl_study.report.tables import csv_line

    yield BOM_UTF8 + csv_line([*TRACE_COLUMNS, "text_withheld"])  # Excel needs the mark for UTF-8.
    for label in run.settings.sets:
        shown = _WITHOUT_TEXT if label in withheld else TRACE_COLUMNS
        for row in trace_rows(run, label):
            cells = (row[name] if name in shown else None for name in TRACE_COLUMNS)
            yield csv_line([*cells, label in withheld])
