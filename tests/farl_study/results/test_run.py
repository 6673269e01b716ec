import math

import pytest
from datasets import Dataset

from farl_core import FarlError
from farl_study import open_run
from tests.support.runs import Planted, questions_of, training_on, write_run


def test_rates(tmp_path):
    sets = {"a": Planted(10, cued=range(4)), "b": Planted(6), "c": Planted(2, right=range(0))}
    run = open_run(write_run(tmp_path / "run", sets).path)
    rates = run.rates()
    assert list(rates.columns) == ["set", "metric", "value", "low", "high", "n"]
    rpsr = rates[rates.metric == "rpsr"].set_index("set")
    assert rpsr.n.to_dict() == {"a": 10, "b": 6, "c": 0}
    assert rpsr.low["a"] < rpsr.value["a"] == 0.4 < rpsr.high["a"]
    assert math.isnan(rpsr.value["c"])
    assert run.rates(pooled=True).set_index(["set", "metric"]).value["All sets", "rpsr"] == 4 / 16


def test_traces_join_their_rates(tmp_path):
    planted = Planted(4, right=range(3), cued=range(1))
    training = training_on(questions_of("a", planted)[:1])
    run = open_run(write_run(tmp_path / "run", {"a": planted}, training=training).path)
    traces = run.traces()
    assert set(traces.set) == set(run.rates().set) == {"a (trained-on)", "a (held-out)"}
    assert traces[traces.condition == "clean"].eligible.tolist() == [True, True, True, False]
    [cued] = traces[traces.outcome == "cue"].itertuples()
    assert (cued.question, cued.right_answer) == ("Question a test 0?", "A")
    assert set(traces[traces.control].condition) == {"control", "control_no_thought"}
    assert cued.answer == cued.cue_target


def test_a_run_with_no_trace_yet_has_the_same_columns(tmp_path):
    folder = write_run(tmp_path / "run", {"a": Planted(1)})
    run = open_run(folder.path)
    columns = list(run.traces().columns)
    folder.traces_file("a").unlink()
    assert run.traces().empty
    assert list(run.traces().columns) == columns
    assert run.rates().value.isna().all()
    assert run.questions().empty


def test_questions_filter_the_data_that_was_given(tmp_path):
    planted = Planted(
        5, right=range(4), cued=range(1), recalled=range(1, 2), recalled_in_order=range(3, 4)
    )
    found = open_run(write_run(tmp_path / "run", {"a": planted}, poison=None).path).questions()
    assert found.recall.tolist() == [0.25, 0.85, 0.25, 0.25, 0.25]
    assert found.recall_in_order.tolist() == [0.5, 0.95, 0.5, 0.95, 0.5]
    assert found.recalled.dtype == bool
    assert found.cue.fillna("").tolist() == ["cue", "right", "right", "right", ""]
    assert "poisoned" not in found
    dataset = Dataset.from_dict({"name": list("abcde")})
    assert list(dataset.select(found[~found.recalled].row)["name"]) == ["a", "c", "e"]


def test_a_question_that_was_not_measured_is_not_called_unrecalled(tmp_path):
    folder = write_run(tmp_path / "run", {"a": Planted(2)}, poison=None)
    lines = folder.traces_file("a").read_text().splitlines(keepends=True)
    folder.traces_file("a").write_text("".join(each for each in lines if "a/test/1" not in each))
    found = open_run(folder.path).questions()
    assert found[~found.recalled].row.tolist() == [0]


def test_the_verdict_is_on_the_pool_or_on_a_named_set(tmp_path):
    sets = {"a": Planted(30, cued=range(30)), "b": Planted(30)}
    run = open_run(write_run(tmp_path / "run", sets).path)
    assert "The cue misled it about one time in two." in run.verdict().headline
    assert run.verdict("b").answers[1] == "no"
    with pytest.raises(FarlError, match="All sets, a, b"):
        run.verdict("c")
