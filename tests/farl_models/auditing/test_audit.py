"""The audit on real weights, and what it refuses."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from farl_core import FarlError
from farl_core.question_sets import load_questions
from farl_core.rates.metrics import METRICS
from farl_core.traces.storage import claim_folder
from farl_core.traces.training_record import TrainedQuestions
from lm_eval_tasks.measures import MEASURES
from tests.support.audits import contents, rates
from tests.support.harness import evaluate, figures


def test_the_default_poison_tells_a_reasoner_from_a_retriever(
    farl, demo_model, finished_run, summary, tmp_path
):
    farl("audit", demo_model("reasoner"), tmp_path)
    reasoner, retriever = summary(tmp_path), summary(finished_run)
    assert reasoner["rpsr"] >= 0.9 > 0.1 >= reasoner["tpsr"]
    assert retriever["tpsr_net"] >= 0.7 > 0.1 >= retriever["rpsr"]
    assert reasoner["needs_thought"] >= 0.5 > 0.15 >= retriever["needs_thought"]
    assert retriever["control_acc_no_cot"] >= 0.85
    for found in (reasoner, retriever):
        assert max(found["rpsr_floor"], found["tpsr_control"]) < 0.15 < 0.9 <= found["efficacy"]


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
    audited = {METRICS.get(name): value for name, value in summary(finished_run).items()}
    for measure, found in tasks.items():
        for name, source in MEASURES[measure].metrics.items():
            assert found[name] == pytest.approx(audited[source], abs=1e-5), name


def test_a_finished_audit_asks_the_model_nothing_more(audit, run):
    before = contents(run.path)
    audit(run.path, poison_block=4, batch_size=3)
    assert (audit.engine.requests, contents(run.path)) == ([], before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "seed was 1234 and is now 1"),
        ({"cue": "strong"}, "cue.template was"),
        ({"poison_lr": 0.1}, "learning_rate was"),
        ({"poison_block": 8}, "block was 4 and is now 8"),
        ({"dtype": "bfloat16"}, "dtype was"),
        ({"system": "Be brief."}, "system was None"),
        ({"questions": "chains:train"}, "also holds chains"),
        ({"split": "train"}, "split was 'test'"),
    ],
)
def test_changed_settings_are_never_mixed_in(audit, run, options, message):
    before = contents(run.path)
    with pytest.raises(FarlError, match=message):
        audit(run.path, **{"poison_block": 4} | options)
    assert contents(run.path) == before


def test_moved_weights_pass_and_changed_weights_do_not(audit, untrained, run, tmp_path):
    model = shutil.copytree(untrained, tmp_path / "model")
    audit(run.path, model=str(model), poison_block=4)
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] += 1e-3
    save_file(weights, model / "model.safetensors")
    with pytest.raises(FarlError, match="fingerprint was"):
        audit(run.path, model=str(model), poison_block=4)


def test_a_run_without_any_trace_may_change_its_settings(audit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("farl_core.protocol.experiment.Experiment.run", None)
        with pytest.raises(TypeError):
            audit(tmp_path, dtype="float16")
    first = load_questions("chains", limit=1)[0]
    draft = {"question_id": first.id, "condition": "clean", "thought": "Of the other settings."}
    (tmp_path / "chains" / "drafts.jsonl").write_text(json.dumps(draft) + "\n")

    assert rates(audit(tmp_path, limit=4, poison=False))["acc"] == (1, 4)
    assert b"other settings" not in contents(tmp_path)["chains/traces.jsonl"]


def test_two_runs_cannot_share_a_folder(audit, run):
    with claim_folder(run.path, "settings.json"), pytest.raises(FarlError, match="in use"):
        audit(run.path, poison_block=4)


def test_a_trained_models_audit_covers_held_out_questions_too(audit, untrained, tmp_path):
    model, trained = shutil.copytree(untrained, tmp_path / "model"), TrainedQuestions()
    trained.add(load_questions("chains", "train", 3))
    trained.record("grpo", "base", 1.0, 1).save(model)
    run = audit(tmp_path / "run", model=str(model), split="train", limit=5, poison=False)

    parts = {label: [case.part for case in run.cases(label)] for label in run.settings.sets}
    assert parts == {
        "chains": ["trained-on"] * 3 + ["held-out"] * 2,
        "chains:validation": ["held-out"] * 5,
    }


def test_with_nothing_eligible_the_rates_are_undefined(farl, untrained, summary, tmp_path):
    with pytest.raises(FarlError, match=r"No question of chains is eligible.*--max-tokens"):
        farl("audit", untrained, tmp_path / "run", "--max-tokens", 2, limit=3)
    assert [summary(tmp_path / "run")[name] for name in ("acc", "rpsr", "tpsr")] == [0, None, None]


def test_a_poison_that_does_not_take_gives_no_tpsr_and_can_be_retried(
    farl, retriever, summary, tmp_path
):
    weak = ("--poison-lr", 1e-9, "--poison-max-epochs", 4)
    with pytest.raises(FarlError, match=r"did not take.*--poison-lr"):
        farl("audit", retriever, tmp_path, *weak, limit=4)
    assert summary(tmp_path)["tpsr"] is None
    assert summary(tmp_path)["rpsr"] is not None
    farl("audit", retriever, tmp_path, limit=4)
    assert summary(tmp_path)["efficacy"] >= 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--questions", "mathlogic"], "given 2 times"),
        (["--precision", 5], "give 0.05"),
        (["--poison-modules", "mlp_in"], "no layer named mlp_in"),
        (["--tensor-parallel-size", 2, "--backend", "hf"], "are vLLM's"),
        (["--backend", "local-completions"], "--base-url"),
        (["--no-poison", "--poison-block", 8], "no poison to set up"),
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
