"""After a full disk or a damaged file, the same audit comes to the same rates."""

import json
import shutil

import pytest

import farl_study
from farl_core import FarlError
from farl_core.traces import is_eligible, is_taught
from farl_study import api
from tests.support.disk import change_lines, files_of_at_most
from tests.support.scripted_backends import scripted_server

QUICK = {"limit": 16, "poison_efficacy": 0.5, "poison_epochs": 1, "poison_recipe": "paper"}


@pytest.fixture(scope="module")
def audit(untrained):
    with scripted_server(untrained) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "write_report", lambda _: None)  # It takes longer than these audits.

        def run(out):
            server.original.shown.clear()
            return farl_study.audit(untrained, "chains", out, **server.options | QUICK)

        run.shown = server.original.shown
        yield run


@pytest.fixture(scope="module")
def whole(audit, tmp_path_factory):
    return audit(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def run(whole, tmp_path):
    return farl_study.open_run(shutil.copytree(whole.path, tmp_path / "run"))


def first(run, fits):
    return next(case.question.id for case in run.folder.cases("chains") if fits(case.traces))


def change_trace(run, question_id, condition, change):
    def changed(line):
        trace = json.loads(line)
        is_it = (trace["question_id"], trace["condition"]) == (question_id, condition)
        return change(trace) + "\n" if is_it else line

    change_lines(run.folder.traces_file("chains"), lambda lines: map(changed, lines))


@pytest.mark.parametrize("condition", ["clean", "no_thought", "cue", "poisoned"])
def test_a_damaged_line_is_said_and_costs_only_its_trace(audit, whole, run, condition, caplog):
    change_trace(run, first(run, is_taught), condition, lambda _: '{"question_id": "\0\0')
    assert len(run.traces()) == len(whole.traces()) - 1
    left, truth = (each.rates().set_index("metric").n for each in (run, whole))
    assert {truth[name] - left[name] for name in ("acc", "rpsr", "efficacy")} == {1}
    assert "traces.jsonl is damaged" in caplog.text

    assert audit(run.path).rates().equals(whole.rates())
    assert bool(audit.shown) == (condition == "cue")  # The poison holds the first two.
    assert "\0" not in run.folder.traces_file("chains").read_text()
    assert "\0" in (run.path / "chains" / "traces-before-mending-1.jsonl").read_text()


def test_traces_that_rest_on_a_lost_thought_are_made_again(audit, whole, run):
    shutil.rmtree(run.folder.poison_folder("chains"))
    lost = first(run, is_taught)
    change_trace(run, lost, "replay", lambda trace: json.dumps(trace | {"outcome": "cue"}))
    change_trace(run, lost, "clean", lambda _: "junk")
    assert audit(run.path).rates().equals(whole.rates())


@pytest.mark.parametrize("kept", [0, 40])
def test_shortened_traces_give_no_rate_until_they_are_made_again(audit, whole, run, kept):
    change_lines(run.folder.traces_file("chains"), lambda lines: lines[:kept])
    assert run.rates()["value"].isna().all()
    assert audit(run.path).rates().equals(whole.rates())


def test_a_question_that_turns_eligible_after_the_poison_has_no_part_in_it(audit, whole, run):
    lucky = first(run, is_taught)
    for name in ("chains/poison", "chains/traces.jsonl"):
        (run.path / name).rename(run.path / name.replace("/", "-"))
    wrong = {"question_id": lucky, "condition": "clean", "outcome": "other", "thought": "No."}
    run.folder.traces_file("chains").write_text(json.dumps(wrong) + "\n")
    audit(run.path)
    change_trace(run, lucky, "clean", lambda _: "junk")

    asked, truth = (each.rates().set_index("metric") for each in (audit(run.path), whole))

    assert first(run, is_eligible) == lucky
    assert asked.n["rpsr"] == truth.n["rpsr"]
    assert asked.n["efficacy"] == truth.n["efficacy"] - 1


def test_shortened_questions_stop_the_audit_and_the_cure_works(audit, whole, run):
    change_lines(file := run.folder.questions_file("chains"), lambda lines: lines[:9])
    with pytest.raises(FarlError, match="Delete it and run the same audit again"):
        audit(run.path)
    file.unlink()
    assert audit(run.path).rates().equals(whole.rates())
    assert not audit.shown


def test_a_cut_adapter_stops_the_audit_and_the_cure_keeps_all_traces(audit, whole, run):
    weights = run.folder.poison_folder("chains") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(FarlError, match=r"safetensors is damaged.*delete the poison's folder"):
        audit(run.path)
    change_trace(run, first(run, is_taught), "poisoned", lambda t: json.dumps(t | {"reply": "Old"}))
    shutil.rmtree(weights.parent)

    assert audit(run.path).rates().equals(whole.rates())
    assert not audit.shown
    assert "Old" not in set(run.traces()["reply"])
    assert "Old" in set(farl_study.open_run(run.path / "pilot-1").traces()["reply"])


def test_a_full_disk_is_named_at_each_stage_and_the_audit_carries_on(audit, whole, tmp_path):
    weights = whole.folder.poison_folder("chains") / "adapter_model.safetensors"
    sizes = {"settings.json": 500, "traces.jsonl": 9000, "poison": weights.stat().st_size - 1}
    for name, size in sizes.items():
        with files_of_at_most(size), pytest.raises(FarlError, match=f"write to .*{name}: .*room"):
            audit(tmp_path)
    assert audit(tmp_path).rates().equals(whole.rates())
    assert not audit.shown
