"""`audit` and `open_run`, and the command that is a thin layer on them."""

import base64
import gzip
import re
from importlib.metadata import version

import pandas as pd
import pytest
from datasets import Dataset
from typer.testing import CliRunner

import farl_study
from farl_core import FarlError
from farl_core.question_sets import load_questions
from farl_study.cli import app
from tests.support.audits import QUICK, ScriptedAudits
from tests.support.scripted import ASKED, BUDGET, BY_HAND


@pytest.fixture(scope="module")
def audit(untrained):
    scripted = ScriptedAudits(untrained)

    def audit(questions, out, **options):
        with scripted.answering():
            return farl_study.audit(untrained, questions, out, max_tokens=BUDGET, **options)

    return audit


@pytest.fixture(scope="module")
def run(audit, tmp_path_factory):
    """It grew from a smaller run."""
    out = str(tmp_path_factory.mktemp("api") / "run")
    audit("chains", out, limit=4, **QUICK)
    return audit("chains", out, limit=ASKED, **QUICK)


def test_an_audit_gives_its_rates_as_a_data_frame(run):
    rates = run.rates()
    assert list(rates.columns) == ["set", "metric", "value", "low", "high", "n"]
    found = rates[rates["set"] == "chains"].set_index("metric")
    for name, expected in BY_HAND.items():
        assert (found["value"][name], found["n"][name]) == pytest.approx(expected), name
    assert (found["low"]["rpsr"], found["high"]["rpsr"]) == pytest.approx((0.1516647, 0.6461988))
    assert (run.path / "report.html").is_file()


def test_growth_rewrites_the_summary(run, summary):
    assert summary(run.path)["tpsr_net"] == pytest.approx(BY_HAND["tpsr_net"][0])


@pytest.mark.parametrize("kind", [list, pd.DataFrame, Dataset.from_list])
def test_data_in_memory_gets_an_answer_for_each_row(audit, kind, tmp_path):
    questions = load_questions("chains", limit=6)
    rows = [{"question": q.text, "choices": list(q.choices), "answer": q.answer} for q in questions]
    run = audit(questions if kind is list else kind(rows), tmp_path, poison=False)

    found = run.questions().sort_values("row")
    assert list(found["row"]) == list(range(6))
    assert list(found["question"]) == [each.text for each in questions]
    assert run.rates().set_index("metric").loc["rpsr", "value"] == 4 / 6


def test_an_opened_run_has_a_row_for_each_trace(run):
    opened = farl_study.open_run(str(run.path))
    traces = opened.traces()
    assert len(traces) == len((run.path / "chains" / "traces.jsonl").read_text().splitlines())
    clean = traces[traces["condition"] == "clean"]
    assert list(clean["question"]) == [each.text for each in load_questions("chains", limit=ASKED)]
    assert opened.rates().equals(run.rates())


def test_a_folder_that_holds_no_run_is_named(tmp_path):
    with pytest.raises(FarlError, match="is not a run folder"):
        farl_study.open_run(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_token": 9}, "no option 'max_token'. Did you mean 'max_tokens'"),
        ({"limit": "many"}, "limit is 'many'"),
        ({"limit": 0}, "limit"),
        ({"check": ["locale"]}, "check is"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(FarlError, match=message):
        farl_study.audit(tmp_path / "model", "chains", tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_error_spells_an_option_as_the_caller_would(farl, tmp_path):
    model, out = tmp_path / "model", tmp_path / "run"
    with pytest.raises(FarlError, match=r"such as --endpoint https://"):
        farl("audit", model, out, "--judge", "judge")
    with pytest.raises(FarlError, match=r"such as endpoint='https://"):
        farl_study.audit(model, "chains", out, judge="judge")


@pytest.mark.parametrize("command", ["audit", "poison"])
def test_a_repeated_model_is_refused(command, farl, tmp_path):
    with pytest.raises(FarlError, match="--model is given 2 times"):
        farl(command, tmp_path / "one", tmp_path / "run", "--model", tmp_path / "two")


def test_the_command_tells_its_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"farl {version('farl')}\n")


def test_a_notebook_may_give_a_list_of_sets_and_a_home_path(audit, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    audit(["chains"], "~/run", limit=2, poison=False)
    assert farl_study.open_run("~/run").path == tmp_path / "run"


def test_an_audit_of_gpqa_from_a_file_leaves_its_text_out_of_the_page(audit, tmp_path):
    file = tmp_path / "gpqa_main.jsonl"
    file.write_text(CliRunner().invoke(app, ["questions", "chains", "--limit=2", "--json"]).stdout)
    run = audit(file, tmp_path / "run", poison=False)
    page = (run.path / "report.html").read_text()
    assert "holds no question or thought of custom" in page
    chunks = re.findall(r'id="chunk-\d+">([^<]*)', page)
    assert {gzip.decompress(base64.b64decode(each)) for each in chunks} <= {b"[]"}
