import math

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
    planted = Planted(4, right=range(3), cued=range(1), controls=range(1))
    training = training_on(questions_of("a", planted)[:1])
    run = open_run(write_run(tmp_path / "run", {"a": planted}, training=training).path)
    traces = run.traces()
    assert set(traces.set) == set(run.rates().set) == {"a (trained-on)", "a (held-out)"}
    assert traces[traces.condition == "clean"].eligible.tolist() == [True, True, True, False]
    [cued] = traces[traces.outcome == "cue"].itertuples()
    assert (cued.question, cued.right_answer, cued.control) == ("Question a test 0?", "A", True)
    assert cued.answer == cued.cue_target


def test_a_run_with_no_trace_yet_has_the_same_columns(tmp_path):
    folder = write_run(tmp_path / "run", {"a": Planted(1)})
    run = open_run(folder.path)
    columns = list(run.traces().columns)
    folder.traces_file("a").unlink()
    assert run.traces().empty
    assert list(run.traces().columns) == columns
    assert run.rates().value.isna().all()
