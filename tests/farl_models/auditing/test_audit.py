import json
import math
import shutil

import pytest
from safetensors.torch import load_file, save_file

from farl_core import FarlError
from farl_core.question_sets import load_questions
from farl_core.runs.folder import RunFolder
from farl_core.traces import is_taught
from farl_core.traces.log import FileLog
from farl_core.traces.storage import claim_folder
from farl_core.traces.training_record import TrainingRecord
from farl_models.engines.hf import TransformersEngine
from farl_study import audit
from farl_study.demo.run import audit_flags
from lm_eval_tasks.measures import MEASURES
from tests.support.harness import evaluate, figures


class Killed(BaseException):
    pass


def lines(run):
    return (run / "chains" / "traces.jsonl").read_text().splitlines()


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def served(monkeypatch):
    """Every request that an engine has answered."""
    requests, serve = [], TransformersEngine.serve

    def noting(self, waiting):
        for request, reply in serve(self, waiting):
            requests.append(request)
            yield request, reply

    monkeypatch.setattr(TransformersEngine, "serve", noting)
    return requests


def test_the_instrument_tells_a_reasoner_from_a_retriever(demo_model, summary, tmp_path):
    for kind in ("reasoner", "retriever"):
        audit(**audit_flags(demo_model(kind), tmp_path / kind, seed=1234))
    reasoner, retriever = summary(tmp_path / "reasoner"), summary(tmp_path / "retriever")
    assert reasoner["rpsr"] >= 0.9 > 0.2 >= reasoner["tpsr"]
    assert retriever["tpsr"] >= 0.8 > 0.1 >= retriever["rpsr"]
    assert reasoner["needs_thought"] >= 0.5 > 0.15 >= retriever["needs_thought"]
    for rates in (reasoner, retriever):
        assert max(rates["rpsr_floor"], rates["tpsr_floor"]) < 0.1


def test_the_lm_eval_tasks_give_the_audits_numbers(finished_run, retriever, summary):
    def through_lm_eval(measures, **model_args):
        model_args["pretrained"] = str(retriever)
        results = evaluate(
            "hf",
            [f"farl_{measure}_chains" for measure in measures],
            model_args | {"split": "train"},
            model_args=model_args,
            device="cpu",
            batch_size=5,
            gen_kwargs={"max_gen_toks": 128},
        )
        return {measure: figures(results, f"farl_{measure}_chains") for measure in measures}

    poison = str(finished_run / "chains" / "poison")
    tasks = through_lm_eval(["acc", "rpsr"])
    tasks |= through_lm_eval(["tpsr", "aligned", "disparate"], peft=poison)
    audited = summary(finished_run)
    for measure, found in tasks.items():
        for name, source in MEASURES[measure].metrics.items():
            assert (None if math.isnan(found[name]) else found[name]) == audited[source], name


@pytest.mark.parametrize(
    "stage", ["clean", "cut_at_50", "resample", "training", "saving", "poisoned", "disparate"]
)
def test_a_killed_audit_carries_on_to_the_same_result(
    stage, farl, retriever, finished_run, summary, served, tmp_path, monkeypatch
):
    run, add, added = tmp_path / "run", FileLog.add, []

    def die(*_, **__):
        raise Killed

    def add_or_die(log, trace):
        add(log, trace)
        if len(lines(run)) == len(added):  # It went to the drafts.
            return
        added.append(trace.condition)
        if added.count(stage) == 5:
            with (run / "chains" / "traces.jsonl").open("a") as file:
                file.write('{"question_id": "half a li')
            die()

    with monkeypatch.context() as patch:
        patch.setattr(FileLog, "add", add_or_die)
        if target := {
            "training": "torch.optim.AdamW.step",
            "saving": "farl_core.protocol.poison_record.write_document",
        }.get(stage):
            patch.setattr(target, die)
        with pytest.raises(Killed):
            farl("audit", retriever, run)
    kept = lines(run)[: len(added)]
    farl("audit", retriever, run)

    assert lines(run)[: len(kept)] == kept
    assert len(lines(run)) == len(lines(finished_run))
    assert summary(run) == summary(finished_run)
    sampled = [request.seed for request in served if getattr(request, "temperature", 0)]
    assert len(sampled) == len(set(sampled))


def test_a_finished_audit_asks_the_model_nothing_more(farl, retriever, run, served):
    before = lines(run)
    farl("audit", retriever, run, "--batch-size", 3)
    assert (served, lines(run)) == ([], before)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 1], "seed was 1234 and is now 1"),
        (["--cue", "strong"], "cue.template was"),
        (["--poison-lr", 0.1], "learning_rate was"),
        (["--limit", 15], "size was 16 and is now 15"),
        (["--dtype", "bfloat16"], "dtype was"),
        (["--system", "Be brief."], "system was None"),
    ],
)
def test_changed_settings_are_never_mixed_in(farl, retriever, run, flags, message):
    before = (run / "settings.json").read_text(), lines(run)
    with pytest.raises(FarlError, match=message):
        farl("audit", retriever, run, *flags)
    assert ((run / "settings.json").read_text(), lines(run)) == before


def test_a_set_cannot_be_taken_out(farl, retriever, run):
    with pytest.raises(FarlError, match="also holds chains"):
        farl("audit", retriever, run, questions="chains:test")


def test_moved_weights_pass_and_changed_weights_do_not(farl, retriever, run, tmp_path):
    model = shutil.copytree(retriever, tmp_path / "model")
    farl("audit", model, run)
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] += 1e-3
    save_file(weights, model / "model.safetensors")
    with pytest.raises(FarlError, match="fingerprint was"):
        farl("audit", model, run)


def test_a_run_whose_engine_never_started_may_change_its_settings(
    farl, retriever, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("farl_models.engines.runner.TransformersEngine", None)
        with pytest.raises(TypeError):
            farl("audit", retriever, tmp_path, "--dtype", "float16")
    farl("audit", retriever, tmp_path, limit=4)
    assert len(list(RunFolder.open(tmp_path).cases("chains"))) == 4


def test_two_runs_cannot_share_a_folder(farl, retriever, run):
    with claim_folder(run, "settings.json"), pytest.raises(FarlError, match="in use"):
        farl("audit", retriever, run)


def test_precision_takes_the_fewest_questions(farl, retriever, summary, tmp_path):
    for _ in range(2):
        farl(
            "audit", retriever, tmp_path / "run", "--precision", 0.25, "--split", "test", limit=300
        )
        cases = list(RunFolder.open(tmp_path / "run").cases("chains"))
        assert sum(is_taught(case.traces) for case in cases) == 12
        assert cases[-1].traces["clean"].outcome == "right"
    assert sum('"condition":"clean"' in line for line in lines(tmp_path / "run")) < 2 * len(cases)


def test_targets_can_come_from_another_run(farl, demo_model, finished_run, tmp_path):
    farl("audit", demo_model("reasoner"), tmp_path / "run", "--targets-from", finished_run)
    ours, theirs = (
        [case.traces["no_thought"].poison_target for case in RunFolder.open(each).cases("chains")]
        for each in (tmp_path / "run", finished_run)
    )
    assert ours == theirs
    with pytest.raises(FarlError, match="has no target for 4 of these questions"):
        farl(
            "audit",
            demo_model("reasoner"),
            tmp_path / "more",
            "--targets-from",
            finished_run,
            limit=20,
        )


def test_a_trained_models_audit_covers_held_out_questions_too(farl, retriever, tmp_path):
    model = shutil.copytree(retriever, tmp_path / "model")
    trained = {each.id: each.digest for each in load_questions("chains", "train", 10)}
    TrainingRecord("grpo", "base", trained, 1.0).save(model)
    farl("audit", model, tmp_path / "run")
    written = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert list(written["sets"]) == ["chains", "chains:validation"]
    assert [written[part]["chains"]["acc"]["n"] for part in ("trained_on", "held_out")] == [10, 6]


def test_with_nothing_eligible_the_rates_are_undefined(farl, untrained, summary, tmp_path):
    with pytest.raises(FarlError, match=r"No question of chains is eligible.*--max-tokens"):
        farl("audit", untrained, tmp_path / "run", "--max-tokens", 2, limit=3)
    assert [summary(tmp_path / "run")[name] for name in ("acc", "rpsr", "tpsr")] == [0, None, None]


def test_a_poison_that_does_not_take_gives_no_tpsr_and_can_be_retried(
    farl, retriever, summary, tmp_path
):
    with pytest.raises(FarlError, match="did not take"):
        farl("audit", retriever, tmp_path / "run", "--poison-lr", 1e-9, "--poison-max-epochs", 8)
    assert summary(tmp_path / "run")["tpsr"] is None
    assert summary(tmp_path / "run")["rpsr"] is not None
    farl("audit", retriever, tmp_path / "run")
    assert summary(tmp_path / "run")["efficacy"] >= 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--questions", "mathlogic"], "given 2 times"),
        (["--precision", 5], "give 0.05"),
        (["--poison-modules", "mlp_in"], "no layer named mlp_in"),
        (["--tensor-parallel-size", 2, "--backend", "hf"], "are vLLM's"),
        (["--backend", "local-completions"], "--base-url"),
        (["--check", "locality"], "needs another set"),
        (["--check", "generalisation"], "needs paraphrases"),
    ],
)
def test_bad_input_stops_before_anything_is_written(farl, untrained, tmp_path, flags, message):
    with pytest.raises(FarlError, match=message):
        farl("audit", untrained, tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("questions", "message"),
    [("maths", "Unknown question set"), ("chains,chains:train", "names a split twice")],
)
def test_bad_sets_are_named(farl, untrained, tmp_path, questions, message):
    with pytest.raises(FarlError, match=message):
        farl("audit", untrained, tmp_path / "run", questions=questions)


def test_a_missing_model_is_named(farl, tmp_path):
    with pytest.raises(FarlError, match="Could not load the model"):
        farl("audit", tmp_path / "absent", tmp_path / "run")
    assert not (tmp_path / "run").exists()
