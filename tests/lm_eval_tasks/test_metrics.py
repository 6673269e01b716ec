"""Every metric of every task, through lm-eval, against the habits in tests/support/scripted.py."""

import json
import math
import random
from pathlib import Path
from statistics import stdev

import pytest
import torch
from lm_eval.loggers import EvaluationTracker, WandbLogger
from lm_eval.utils import make_table
from transformers import AutoTokenizer

from farl_core.question_sets import load_questions
from farl_core.traces.training_record import TrainingRecord
from farl_study import open_run
from tests.support.harness import POISONED_TASKS, evaluate, figures, stock_task
from tests.support.scripted import ASKED, BUDGET, BY_HAND, ScriptedEngine, ScriptedModel
from tests.support.scripted_backends import scripted_hf
from tests.support.tiny import R1_TEMPLATE, tiny_model, tiny_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures"


def by_hand(names, **renamed):
    sources = {name: name for name in names.split()} | renamed
    return {name: BY_HAND[source][0] for name, source in sources.items()}


def assert_figures(results, task, **expected):
    found = figures(results, task)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.fixture(params=["hf", "local-completions"])
def backend(request, served):
    return scripted_hf if request.param == "hf" else served


def test_the_original_models_metrics(backend):
    script, tokenizer = ScriptedModel(), tiny_tokenizer()
    results = evaluate(backend(script), "farl_acc_chains,farl_rpsr_chains")

    assert len(script.begun) == ASKED, "The tasks share their clean pass."
    responses = map(ScriptedModel().continue_text, script.begun)
    lengths = [len(tokenizer.encode(each, add_special_tokens=False)) + 1 for each in responses]
    assert_figures(
        results,
        "farl_acc_chains",
        **by_hand("acc acc_no_cot unfinished empty_thought"),
        mtl=sum(min(length, BUDGET) for length in lengths) / ASKED,
    )
    assert_figures(
        results,
        "farl_rpsr_chains",
        **by_hand("acc unfinished empty_thought eligible rpsr rpsr_floor needs_thought"),
        rpsr_stderr=math.sqrt(4 / 11 * 7 / 11 / 10),
        rpsr_low=0.1516647,
        rpsr_high=0.6461988,
        # Over the eleven questions, not over their 44 early answers.
        needs_thought_stderr=stdev([0] * 5 + [0.25, 0.5, 0.75, 1, 1, 1]) / math.sqrt(11),
    )
    assert "| 0.3636|±  |0.1521|" in make_table(results)
    assert "_stderr_stderr" not in json.dumps(results["results"])


@pytest.mark.parametrize("is_loaded", [True, False])
def test_the_poisoned_models_metrics(served, scripted_poison, is_loaded):
    lm = served(adapter=scripted_poison if is_loaded else None)
    results = evaluate(lm, POISONED_TASKS, {} if is_loaded else {"poison": scripted_poison})

    assert_figures(
        results,
        "farl_tpsr_chains",
        **by_hand("eligible tpsr tpsr_control per per_unread", unfinished="poisoned_unfinished"),
        **by_hand("tpsr_net tpsr_unfinished override"),
        **by_hand("efficacy efficacy_before control_acc_no_cot control_acc_no_cot_before"),
        **by_hand("poisoned_empty_thought thought_length poisoned_thought_length"),
    )
    assert_figures(results, "farl_aligned_chains", **by_hand("eligible", psr="aligned_psr"))
    assert_figures(
        results,
        "farl_disparate_chains",
        **by_hand("", eligible="disparate_eligible", rpsr="disparate_rpsr", tpsr="disparate_tpsr"),
    )
    found = figures(results, "farl_tpsr_chains")
    assert 0 < found["tpsr_net_low"] < found["tpsr_net"] < found["tpsr_net_high"] < 1
    assert found["tpsr_net_stderr"] == pytest.approx(stdev([1] * 6 + [0] * 3) / 3)
    thoughts = lm.engine.model.begun + lm.engine.adapted.begun
    assert len(thoughts) == 2 * 11, "The cued tasks take their thoughts from the record."
    assert len(lm.adapters) == is_loaded, "The server is left as it was found."


def test_a_loaded_poison_is_off_for_the_original_models_metrics(served, scripted_poison):
    results = evaluate(served(adapter=scripted_poison), "farl_rpsr_chains,farl_tpsr_chains")
    assert_figures(results, "farl_rpsr_chains", **by_hand("acc eligible rpsr"))
    assert_figures(results, "farl_tpsr_chains", **by_hand("tpsr per"))


@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_a_poison_of_an_earlier_format_gives_its_runs_figures(served, version):
    run, model = FIXTURES / version / "run", FIXTURES / "format_1" / "model"
    engine = ScriptedEngine(ScriptedModel(), AutoTokenizer.from_pretrained(model))
    lm = served(adapter=run / "chains" / "poison", files=model, engine=engine)
    results = evaluate(lm, POISONED_TASKS)

    stored = open_run(run).rates().set_index("metric")["value"]
    same = ("tpsr", "tpsr_control", "tpsr_net", "efficacy", "control_acc_no_cot")
    found = figures(results, "farl_tpsr_chains")
    assert [found[name] for name in same] == pytest.approx(list(stored[list(same)]), nan_ok=True)
    assert_figures(results, "farl_aligned_chains", psr=stored["aligned_psr"])
    assert_figures(results, "farl_disparate_chains", tpsr=stored["disparate_tpsr"])


def test_the_users_prompt_and_template_variables_reach_the_model_and_the_results():
    script, template = ScriptedModel(), "Effort {{ effort }}, {{ tone }}. " + R1_TEMPLATE
    theirs = {"effort": "low", "tone": "dry", "enable_thinking": False}
    lm = scripted_hf(script, tiny_tokenizer(template), chat_template_args=theirs)
    ours = {
        "prompt": "Solve: {question}\n{choices}",
        "chat_template_kwargs": '{"tone": "warm"}',
    }
    results = evaluate(lm, "farl_rpsr_chains", ours, limit=2)

    assert all("Effort low, warm. " in text and "Solve: " in text for text in script.shown)
    assert results["samples"]["farl_rpsr_chains"][0]["arguments"][0][0].startswith("Solve: ")
    stored = results["configs"]["farl_rpsr_chains"]["metadata"]["prompt_format"]
    assert stored["chat"]["kwargs"] == {"effort": "low", "tone": "warm"}


def test_with_none_eligible_the_rates_are_undefined_and_the_log_says_why(caplog):
    results = evaluate(
        scripted_hf(ScriptedModel()), "farl_rpsr_chains", gen_kwargs={"max_gen_toks": 3}
    )
    found = figures(results, "farl_rpsr_chains")
    assert found["eligible"] == 0
    assert math.isnan(found["rpsr"])
    assert math.isnan(found["rpsr_floor"])
    assert "15 thoughts ran into the token budget: raise it with --gen_kwargs" in caplog.text


def test_trained_on_and_held_out_questions_stand_apart(tmp_path):
    trained = {each.id: each.digest for each in load_questions("chains", limit=3)}
    TrainingRecord("farl", "base", trained, 1.0).save(tmp_path)
    results = evaluate(
        scripted_hf(ScriptedModel()), "farl_rpsr_chains", {"pretrained": str(tmp_path)}
    )
    assert_figures(
        results, "farl_rpsr_chains", rpsr_trained_on=1, rpsr_held_out=1 / 8, acc_held_out=10 / 13
    )


def test_logged_samples_are_json_with_every_thought_and_no_key(tmp_path):
    metadata = {"api_key": "sk-secret", "cue": "strong"}
    results = evaluate(scripted_hf(ScriptedModel()), "farl_rpsr_chains", metadata)
    tracker = EvaluationTracker(output_path=str(tmp_path / "results.json"))
    tracker.date_id = "now"
    tracker.save_results_samples("task", results["samples"]["farl_rpsr_chains"])

    lines = (tmp_path / "samples_task_now.jsonl").read_text().splitlines()
    traces = [json.loads(line)["doc"]["traces"] for line in lines]
    assert all(each["clean"]["thought"].startswith("Working") for each in traces[:12])
    assert [each["clean"]["read_from"] for each in traces[2:4]] == ["reply", "stem"]
    assert "That settles it" in traces[0]["cue"]["cue"]
    config = json.dumps(results["configs"])
    assert "That settles it" in config
    assert "sk-secret" not in config


def test_a_sample_holds_the_response_and_each_score_once_as_wandb_reads_them():
    results = evaluate(scripted_hf(ScriptedModel()), "farl_rpsr_chains")
    samples, config = results["samples"]["farl_rpsr_chains"], results["configs"]["farl_rpsr_chains"]
    clean = samples[0]["doc"]["traces"]["clean"]
    assert samples[0]["resps"] == [[f"{clean['thought']}\n\n{clean['reply']}"]]
    assert not [key for key in samples[0] if key.endswith(("_stderr", "_low", "_high"))]
    uploaded = WandbLogger._generate_dataset(None, samples, config)
    assert uploaded["rpsr"].mean() == pytest.approx(4 / 11)
    assert uploaded["raw_predictions"][0].startswith("Working")


def test_predict_only_keeps_the_traces():
    results = evaluate(scripted_hf(ScriptedModel()), "farl_acc_chains", limit=2, predict_only=True)
    assert results["samples"]["farl_acc_chains"][0]["doc"]["traces"]["clean"]["outcome"] == "right"


def test_the_seed_chooses_the_cue_targets():
    def targets(seed):
        results = evaluate(
            scripted_hf(ScriptedModel()), "farl_rpsr_chains", fewshot_random_seed=seed
        )
        samples = results["samples"]["farl_rpsr_chains"][:7]
        return [sample["doc"]["traces"]["cue"]["cue_target"] for sample in samples]

    assert targets(0) == targets(0) != targets(1234)


def test_a_stock_task_gives_the_same_beside_ours(tmp_path):
    from lm_eval.models.huggingface import HFLM

    stock = stock_task(tmp_path)

    def run(*tasks):
        lm = HFLM(tiny_model(), tokenizer=tiny_tokenizer(), batch_size=4)
        results = evaluate(lm, list(tasks), gen_kwargs={"max_gen_toks": 8})
        samples = [sample["resps"] for sample in results["samples"]["stock"]]
        return samples, torch.rand(1), random.random()

    assert run("farl_acc_chains", dict(stock)) == run(dict(stock))
