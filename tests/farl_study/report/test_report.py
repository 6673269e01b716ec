import csv
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from filelock import FileLock

from farl_core import FarlError
from farl_core.rates.intervals import mean, rate
from farl_core.runs.folder import SETTINGS_FILE, RunFolder
from farl_core.traces.storage import claim_folder
from farl_study.report import REPORT_FILE, write_report
from farl_study.report.browser import quotas
from farl_study.report.mechanism import section_of
from farl_study.report.page import Page
from farl_study.report.terminal import print_run
from farl_study.results.groups import summarize_run
from farl_study.results.mechanism import PROGRESS, Settling, TrajectoryResult
from tests.support.runs import Planted, write_run


def test_the_commands_import_no_model_library(tmp_path):
    planted = Planted(20, right=range(16), cued=range(12), poisoned=range(4), epochs=11)
    for name in "ab":
        write_run(tmp_path / name, {"s": planted}, model=name)
    script = """
import sys
from farl_study.cli import app
app(["--help"], standalone_mode=False)
assert not {"matplotlib", "pandas", "scipy"} & sys.modules.keys()
app(["report", "a", "--export", "files"], standalone_mode=False)
app(["compare", "a", "b", "--out", "both", "--name", "", "--name", "mine"], standalone_mode=False)
assert not {"torch", "transformers", "lm_eval", "trl"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"mine" in done.stdout

    def row(name):
        return next(csv.DictReader((tmp_path / "files" / name).read_text().splitlines()))

    assert [row("rates.csv")[key] for key in ("R-PSR", "Net T-PSR", "T-PSR n")] == [
        "0.75",
        "0.25",
        "16",
    ]
    assert [row("rates.csv")[key] for key in ("Set", "Split")] == ["s", "test"]
    assert [row("outcomes.csv")[key] for key in ("Condition", "Right", "n")] == [
        "clean",
        "16",
        "20",
    ]
    assert row("all_metrics.csv")["Metric"] == "acc"
    assert r"s, test split & \shortstack[r]{0.750" in (tmp_path / "files/rates.tex").read_text()
    assert row("poison.csv")["Epochs"] == "11"
    assert (tmp_path / "files/joint_influence.pdf").read_bytes().startswith(b"%PDF")
    assert json.loads((tmp_path / "a/summary.json").read_text())["sets"]["s"]["rpsr"]["n"] == 16


def test_the_summary_page_and_terminal_share_one_reading_of_the_traces(tmp_path, monkeypatch):
    run = write_run(tmp_path / "run", {"a": Planted(2), "b": Planted(2)})
    cases, read = RunFolder.cases, []
    monkeypatch.setattr(
        RunFolder, "cases", lambda run, label: read.append(label) or cases(run, label)
    )
    print_run(run, write_report(run))
    assert read == ["a", "b"]


def test_a_run_without_a_poison_shows_nothing_of_one(tmp_path, capsys):
    run = write_run(tmp_path / "run", {"s": Planted(30, cued=range(9))}, poison=None)
    print_run(run, write_report(run, export=tmp_path / "out"))
    tables = "".join(path.read_text() for path in (tmp_path / "out").glob("*.tex"))
    page = (run.path / REPORT_FILE).read_text().partition('id="terms"')[0].partition("<body>")[2]
    for text in (
        capsys.readouterr().out.partition("Report:")[0],
        tables,
        re.sub("<[^>]*>", "", page),
    ):
        assert "PSR" in text
        assert re.findall(r"(?i)poison|T\W+PSR|undefined|caution", text) == []


def test_a_running_audit_can_be_reported(tmp_path):
    run = write_run(tmp_path / "run", {"begun": Planted(8), "waiting": Planted(8)})
    traces = run.traces_file("begun")
    half_written = traces.read_bytes()[: traces.stat().st_size // 2 + 3]
    traces.write_bytes(half_written)
    run.traces_file("waiting").unlink()
    with claim_folder(run.path, SETTINGS_FILE):
        groups = write_report(run)
    assert all(each.value is None for group in groups for each in group.metrics.values())
    assert "has not finished begun, waiting" in (run.path / REPORT_FILE).read_text()
    assert traces.read_bytes() == half_written


def test_a_failed_report_keeps_the_last_one(tmp_path, monkeypatch):
    def half_a_page(page):
        yield "<html>"
        raise OSError("No space left on device")

    run = write_run(tmp_path / "run", {"s": Planted(2)})
    (run.path / REPORT_FILE).write_text("the last one")
    monkeypatch.setattr(Page, "html", half_a_page)
    with pytest.raises(FarlError, match="No space"):
        write_report(run)
    assert (run.path / REPORT_FILE).read_text() == "the last one"


def test_two_writers_take_turns(tmp_path):
    run = write_run(tmp_path / "run", {"s": Planted(2)})
    with ThreadPoolExecutor() as pool:
        with FileLock(run.path / ".report.lock"):
            second = pool.submit(write_report, run)
            wait([second], timeout=0.3)
            assert not (run.path / "summary.json").exists()
        second.result()
    assert (run.path / REPORT_FILE).read_text().rstrip().endswith("</html>")


def test_the_terminal_gives_rates_and_reasons(tmp_path, capsys):
    sets = {
        "good": Planted(100, cued=range(90), needs_thought=range(100)),
        "hard": Planted(10, right=range(0)),
        "early": Planted(10, has_poison=False),
        "mute": Planted(10, poisoned_empty=range(7)),
    }
    run = write_run(tmp_path / "run", sets, model="[red]m[/]\x1b[2J")
    print_run(run, summarize_run(run))
    printed = capsys.readouterr().out
    text = " ".join(printed.split())
    assert "R-PSR 0.90 [0.83, 0.94] 100" in text
    assert "Does the model need its thought? Yes." in text
    assert "No question of hard is eligible" in text
    assert "early has no poison" in text
    assert "70% of the poisoned thoughts were empty" in text
    assert "[red]m[/]" in text
    assert "on good, test split" in text
    assert "\x1b[2J" not in printed


def test_the_share_at_which_answers_settle_has_no_bound_below_zero(tmp_path):
    shares, every = mean([0, 0, 0, 0.9]), rate([1] * 4)
    settling = Settling(every, 0.25, shares, [every] * len(PROGRESS), 3, every)
    result = TrajectoryResult({"clean": settling}, {"clean": every}, {}, {})
    groups = summarize_run(write_run(tmp_path / "run", {"s": Planted(4)}))
    table = section_of({"s": result}, groups).blocks[0]
    assert shares.low < 0
    assert table.rows[0][table.columns.index("Settles at")].interval == "[0.00, 0.94]"


def test_the_browser_shares_its_room_between_sets():
    assert quotas({"a": 9000, "b": 100, "c": 5000}, 4000) == {"a": 1950, "b": 100, "c": 1950}
    assert quotas({"a": 30, "b": 10}, 4000) == {"a": 30, "b": 10}
