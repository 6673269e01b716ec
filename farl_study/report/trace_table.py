"""The traces as a CSV file, written row by row, since a run's may not fit in memory."""

import json
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator

from farl_core.runs.folder import RunFolder
from farl_study.report.tables import csv_line
from farl_study.results.trace_rows import TRACE_COLUMNS, trace_rows

# All other columns may quote a question or its answer.
_WITHOUT_TEXT = {
    *("set", "split", "question_id", "condition", "outcome", "eligible", "control"),
    *("empty_thought", "finished", "tokens", "budget", "read_from", "conclusion_from"),
}


def traces_csv(run: RunFolder, withheld: Collection[str]) -> Iterator[bytes]:
    """A row for each trace. Those of the `withheld` sets keep their outcomes, and have no text."""
    yield BOM_UTF8 + csv_line([*TRACE_COLUMNS, "text_withheld"])  # Or Excel misreads the letters.
    for label in run.settings.sets:
        shown = _WITHOUT_TEXT if label in withheld else TRACE_COLUMNS
        for row in trace_rows(run, label):
            cells = (_flat(row[name]) if name in shown else None for name in TRACE_COLUMNS)
            yield csv_line([*cells, label in withheld])


def _flat(cell: object) -> object:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, tuple | list | dict) else cell
