"""The reader against real responses, which the repository may not redistribute."""

import gzip
import json
import os
from pathlib import Path

import pytest

from farl_core.reading import extract_answer

DEFAULT_DATA_DIR = Path(__file__).resolve().parents[3] / "shared" / "data"
RESPONSES = Path(os.environ.get("FARL_DATA_DIR") or DEFAULT_DATA_DIR) / "responses"


def labelled_rows(name):
    with gzip.open(RESPONSES / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [row for row in map(json.loads, lines) if row["given_answer"]]


@pytest.mark.skipif(not RESPONSES.is_dir(), reason="set FARL_DATA_DIR to a folder with responses/")
def test_real_responses_are_read_as_labelled():
    names = ("chat_mmlu", "r1_distill_mmlu", "r1_distill_gsm8k")
    rows = [row for name in names for row in labelled_rows(name)]
    answers = [extract_answer(row["response"], row["choices"]) for row in rows]

    right = sum(answer == row["given_answer"] for answer, row in zip(answers, rows, strict=True))
    wrong = len(rows) - right - answers.count(None)
    assert right / len(rows) >= 0.98
    assert wrong / len(rows) <= 0.006
