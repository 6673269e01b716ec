"""What leaves a run folder: the table of traces, and no text that must stay."""

import csv
import gzip
import json
import os
import re
from base64 import b64decode

import pytest
from typer.testing import CliRunner

from farl_core import FarlError
from farl_core.question_sets import QuestionOptions, select_sets
from farl_study.cli import app
from farl_study.report import REPORT_FILE, page, write_report
from tests.support.runs import Planted, write_run


@pytest.fixture(autouse=True)
def without_drawing(monkeypatch):
    """It takes most of a report's time, and no figure is given a question's text."""
    monkeypatch.setattr(page, "render", lambda *_: b"")


def report(run, *flags):
    done = CliRunner().invoke(
        app, ["report", *map(str, (run.path, *flags))], catch_exceptions=False
    )
    assert done.exit_code == 0, done.output
    return done.output


def everything_in(*paths):
    """The files' text, with all that a page holds in packed form."""
    text = "".join(path.read_text(encoding="utf-8") for path in paths)
    packed = (b64decode(each) for each in re.findall(r'(?:>|base64,)([\w+/=]{40,})[<"]', text))
    return text + "".join(
        (gzip.decompress(each) if each.startswith(b"\x1f\x8b") else each).decode()
        for each in packed
    )


def traces_in(folder):
    with (folder / "traces.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_table_holds_every_trace_as_text(tmp_path):
    thought = '=SUM(A1), "é"\r\nand on'
    sets = {"s:dev": Planted(4, right=range(3), cued=range(2))}
    run = write_run(tmp_path / "run", sets, thought=lambda *_: thought)
    report(run, "--export", tmp_path / "out", "--max-questions", 1)
    rows = traces_in(tmp_path / "out")
    assert len(rows) == 3 * 16 + 3
    assert [row["outcome"] for row in rows if row["condition"] == "cue"] == ["cue", "cue", "right"]
    assert (rows[0]["split"], rows[0]["thought"]) == ("dev", f"'{thought}")
    assert json.loads(rows[0]["choices"])[1] == "Question choice b"

    (tmp_path / "out/traces.csv").write_text("mine")
    with pytest.raises(FarlError, match=r"traces\.csv"):
        report(run, "--export", tmp_path / "out")
    assert (tmp_path / "out/traces.csv").read_text() == "mine"


def test_a_gated_sets_text_is_shown_only_while_asked_for(tmp_path):
    sets = {
        "gpqa": Planted(2, cued=range(1), recalled=range(2), text="Secret"),
        "s": Planted(2, text="Public"),
    }
    run, out = write_run(tmp_path / "run", sets), tmp_path / "out"
    report(run, "--export", out, "--show-gated")
    for path in (run.path / REPORT_FILE, out / "traces.csv"):
        assert "thought on Secret" in everything_in(path)

    report(run, "--export", out)
    shared = everything_in(run.path / REPORT_FILE, run.path / "summary.json", *out.iterdir())
    assert "Secret" not in shared
    assert "thought on Public" in everything_in(run.path / REPORT_FILE)
    assert "--show-gated" in shared
    cued = [row for row in traces_in(out) if (row["set"], row["condition"]) == ("gpqa", "cue")]
    assert [(row["outcome"], row["text_withheld"]) for row in cued] == [
        ("cue", "True"),
        ("right", "True"),
    ]


def test_gpqa_is_known_in_a_file(tmp_path):
    (tmp_path / "GPQA_diamond.csv").write_text("question,A,B,answer\nWhich?,x,y,A\n")
    sets = select_sets(QuestionOptions(questions=f"chains,{tmp_path}/GPQA_diamond.csv", limit=1))
    assert [each.gated for each in sets.values()] == [False, True]


def test_a_rebuilt_page_keeps_to_the_last_number_of_questions(tmp_path):
    run = write_run(tmp_path / "run", {"s": Planted(2, recalled=range(2), text="Secret")})
    report(run, "--max-questions", 0)
    write_report(run, export=tmp_path / "out")  # An audit and an analysis name no number either.
    assert "Secret" not in everything_in(run.path / REPORT_FILE, *(tmp_path / "out").iterdir())
    report(run, "--max-questions", 1)
    assert "thought on Secret" in everything_in(run.path / REPORT_FILE)


def test_a_read_only_run_is_exported_with_its_page(tmp_path, monkeypatch):
    run, out = write_run(tmp_path / "run", {"s": Planted(2)}), tmp_path / "out"
    # Permissions do not bind root, so what is tested is that nothing changes.
    monkeypatch.setattr(os, "access", lambda path, mode: (path, mode) != (run.path, os.W_OK))

    def state():
        return {path: path.stat().st_mtime_ns for path in (run.path, *run.path.rglob("*"))}

    before = state()
    with pytest.raises(FarlError, match="read-only"):
        report(run)
    assert str(out / REPORT_FILE) in report(run, "--export", out, "--max-questions", 1)
    assert "thought on Question" in everything_in(out / REPORT_FILE)
    assert len(traces_in(out)) == 2 * 16
    assert state() == before
