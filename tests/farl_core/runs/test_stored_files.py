"""A stored file that was cut or edited is refused, in both formats."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from farl_core.protocol.poison_record import Poison

import farl_study
from farl_core import FarlError
from farl_core.runs.folder import RunFolder
from farl_core.traces.log import FileLog
from farl_core.traces.question_log import write_questions
from farl_study.results.cautions import cautions
from farl_study.results.summary import summarize_run
from tests.support.disk import change_lines

ROOT = Path(__file__).parents[3]
OLD_RUN = ROOT / "tests" / "fixtures" / "format_1" / "run"


def other_answer(lines):
    first = json.loads(lines[0])
    return [json.dumps(first | {"answer": "AB"[first["answer"] == "A"]}) + "\n", *lines[1:]]


CHANGES = {
    "emptied": lambda lines: [],
    "shortened": lambda lines: lines[:-3],
    "thinned": lambda lines: lines[1:],
    "repeated": lambda lines: [*lines[:-1], lines[0]],
    "edited": other_answer,
}


@pytest.fixture(params=["format 1", "format 2"])
def run(request, tmp_path):
    """The run of 0.1.0, as it is or with its questions and poison written again today."""
    run = RunFolder.open(shutil.copytree(OLD_RUN, tmp_path / "run"))
    if request.param == "format 2":
        write_questions(run.questions_file("chains"), run.questions("chains"))
        refreeze(run)
    return run


def refreeze(run):
    poison = run.poison("chains")
    questions = poison.questions()
    with FileLog(run.traces_file("chains")) as log:
        Poison(poison.folder, replace(poison.record, eligible=11)).freeze(questions, log, log)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("settings", [{}, {"precision": 0.3}], ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_a_runs_changed_questions_give_no_rates(run, change, settings):
    RunFolder(run.path, replace(run.settings, **settings)).save_settings()
    assert len(farl_study.open_run(run.path).rates())
    change_lines(run.questions_file("chains"), CHANGES[change])
    with pytest.raises(FarlError, match=r"questions\.jsonl is damaged"):
        farl_study.open_run(run.path).rates()


@pytest.mark.parametrize("change", ["emptied", "shortened", "edited"])
def test_questions_that_a_precision_or_a_generator_changed_are_checked_too(run, change):
    shutil.rmtree(run.poison_folder("chains"))
    written = [replace(each, paraphrase="Other words") for each in run.questions("chains")[:9]]
    run = RunFolder(run.path, replace(run.settings, precision=0.3, generator="writer"))
    write_questions(run.questions_file("chains"), written)
    assert run.questions("chains") == written
    change_lines(run.questions_file("chains"), CHANGES[change])
    with pytest.raises(FarlError, match=r"questions\.jsonl is damaged"):
        run.questions("chains")


@pytest.mark.parametrize("name", ["questions.jsonl", "traces.jsonl"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_poisons_changed_questions_or_traces_are_refused(run, name, change):
    change_lines(run.poison_folder("chains") / name, CHANGES[change])
    with pytest.raises(FarlError, match=r"jsonl is damaged.*delete the poison's folder"):
        run.poison("chains").questions()


@pytest.mark.parametrize(
    "changes",
    [{"lora_alpha": 8}, {"use_rslora": True}, {"target_modules": ["q_proj"]}],
    ids=str,
)
def test_an_edited_adapter_config_is_refused(run, changes):
    edit_config(run.poison_folder("chains"), **changes)
    for read in (Poison.adapter, Poison.questions):
        with pytest.raises(FarlError, match=r"adapter_config\.json is damaged"):
            read(run.poison("chains"))


def test_cut_weights_are_refused_and_the_rates_still_open(run):
    rates = farl_study.open_run(run.path).rates()
    weights = run.poison_folder("chains") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(FarlError, match=r"safetensors is damaged.*Restore it"):
        run.poison("chains").adapter()
    assert farl_study.open_run(run.path).rates().equals(rates)


def test_one_changed_weight_is_noticed(run):
    refreeze(run)
    weights = run.poison_folder("chains") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\x80?")
    with pytest.raises(FarlError, match="edited after training"):
        run.poison("chains").adapter()


def test_a_moved_base_model_and_other_line_ends_change_nothing(run):
    before = run.questions("chains"), run.poison("chains").questions()
    edit_config(run.poison_folder("chains"), base_model_name_or_path="/elsewhere")
    for path in run.path.rglob("*.jsonl"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert (run.questions("chains"), run.poison("chains").questions()) == before
    assert run.poison("chains").adapter() == run.poison_folder("chains")


def test_a_poison_without_its_adapter_opens_but_cannot_be_loaded():
    poison = RunFolder.open(ROOT / "examples" / "smollm3-arc").poison("arc_challenge")
    assert len(poison.questions()) == 27
    with pytest.raises(FarlError, match="it is missing"):
        poison.adapter()


def test_reading_a_run_writes_nothing(run):
    def state():
        return {path: path.stat().st_mtime_ns for path in (run.path, *run.path.rglob("*"))}

    change_lines(run.traces_file("chains"), lambda lines: ["junk\n", *lines, '{"half'])
    before, opened = state(), farl_study.open_run(run.path)
    assert opened.rates()["n"].max() == 16
    assert len(opened.traces()) == 123
    assert opened.folder.poison("chains").adapter()
    assert state() == before


def test_a_damaged_line_takes_its_question_out_of_every_rate_and_is_said(run):
    """The first question is answered rightly, as are 12 of the other 15."""
    change_lines(run.traces_file("chains"), lambda lines: ["junk\n", *lines[1:]])
    (group,) = summarize_run(run)
    assert (group.metrics["acc"].value, group.metrics["rpsr"].n) == (12 / 15, 10)
    assert "A damaged trace keeps 1 of the questions out" in next(cautions(group))

    change_lines(run.traces_file("chains"), lambda lines: lines[:-30])
    assert summarize_run(run)[0].metrics["acc"].value is None
