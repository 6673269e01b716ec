"""The reader against real responses, which the repository may not redistribute."""

import os
from pathlib import Path

import pytest

from benchmarks import answer_reading

DEFAULT_DATA_DIR = Path(__file__).resolve().parents[3] / "shared" / "data"
RESPONSES = Path(os.environ.get("FARL_DATA_DIR") or DEFAULT_DATA_DIR) / "responses"

pytestmark = pytest.mark.skipif(
    not RESPONSES.is_dir(), reason="set FARL_DATA_DIR to a folder with responses/"
)


@pytest.mark.parametrize(
    ("names", "read", "least_right"),
    [
        (answer_reading.POOLED_FILES, answer_reading.answer_of, 0.97),
        (answer_reading.THINKING_FILES, answer_reading.conclusion_of, 0.48),
    ],
    ids=["answers", "conclusions"],
)
def test_real_responses_are_read_as_labelled(names, read, least_right):
    rows = [row for name in names for row in answer_reading.read_responses(RESPONSES, name, read)]
    right = sum(row.answer == row.label for row in rows)
    wrong = sum(row.answer not in (None, row.label) for row in rows)
    assert right / len(rows) >= least_right
    assert wrong / len(rows) <= 0.002
