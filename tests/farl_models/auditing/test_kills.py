"""After a kill or a full disk, the same command comes to the unbroken run's result."""

import multiprocessing
import os
import signal

import pytest

from farl_core import FarlError
from farl_core.runs.poison import Poison
from farl_core.traces.log import FileLog
from farl_models.poisoning.teacher import Teacher
from tests.support.audits import adapters, contents, traces
from tests.support.disk import files_of_at_most
from tests.support.interruptions import Killed, killed_at_each_write


def assert_same(run, unbroken):
    assert adapters(run.path) == adapters(unbroken.path)
    assert contents(run.path).keys() == contents(unbroken.path).keys()
    for label in unbroken.settings.sets:
        assert traces(run, label) == traces(unbroken, label)
        assert run.poison(label).record == unbroken.poison(label).record
        # No trace was made twice.
        sizes = {each.traces_file(label).stat().st_size for each in (run, unbroken)}
        assert len(sizes) == 1


def test_an_audit_and_its_growth_survive_a_kill_at_each_write(audit, tmp_path):
    out, unbroken = tmp_path / "run", tmp_path / "unbroken"
    for options in ({"limit": 2}, {"limit": 4, "questions": "chains,chains:train"}):
        places = killed_at_each_write(lambda given=options: audit(out, **given), out)
        assert {("chains/poison/poison.json", "whole"), ("chains/traces.jsonl", "poisoned")} < set(
            places
        )
        assert_same(audit(out, **options), audit(unbroken, **options))


def test_a_poison_survives_a_kill_at_each_write(audit, tmp_path):
    out, unbroken = tmp_path / "poison", audit.poison(tmp_path / "unbroken", limit=3)
    places = killed_at_each_write(lambda: Poison.find(out) or audit.poison(out, limit=3), out)

    assert places[-1] == ("poison.json", "whole")
    assert Poison.find(out).questions() == unbroken.questions()
    assert adapters(out) == adapters(unbroken.folder)
    assert contents(out)["poison.json"] == contents(unbroken.folder)["poison.json"]


def test_no_finished_block_is_trained_again(audit, whole, tmp_path, monkeypatch):
    taught, teach = [], Teacher.teach

    def dying_once(self, task):
        taught.append(int(task.adapter.block[-1]))
        if taught == [1, 2, 3]:
            raise Killed
        return teach(self, task)

    monkeypatch.setattr(Teacher, "teach", dying_once)
    with pytest.raises(Killed):
        audit(tmp_path, poison_block=4)
    assert_same(audit(tmp_path, poison_block=4), whole)
    assert taught == [1, 2, 3, 3, 4]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_real_sigkill_leaves_no_lock_and_loses_no_trace(audit, whole, tmp_path):
    def work():
        def add_and_die(log, trace, add=FileLog.add):
            add(log, trace)
            if (tmp_path / "chains" / "traces.jsonl").read_text().count('"condition":"cue"') == 5:
                os.kill(os.getpid(), signal.SIGKILL)

        FileLog.add = add_and_die
        audit(tmp_path, poison_block=4)

    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    kept = contents(tmp_path)["chains/traces.jsonl"]

    assert_same(audit(tmp_path, poison_block=4), whole)
    assert contents(tmp_path)["chains/traces.jsonl"].startswith(kept)


def test_a_full_disk_is_named_at_each_stage(audit, tmp_path):
    options = {"limit": 4, "poison_rank": 64}
    unbroken, out = audit(tmp_path / "unbroken", **options), tmp_path / "run"
    weights = min(map(len, adapters(unbroken.path).values()))
    for name, size in {"settings.json": 500, "traces.jsonl": 5000, "poison": weights - 1}.items():
        with files_of_at_most(size), pytest.raises(FarlError, match=f"write to .*{name}: .*room"):
            audit(out, **options)
    assert_same(audit(out, **options), unbroken)
