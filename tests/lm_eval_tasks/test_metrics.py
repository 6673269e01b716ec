"""Every metric of every task, through lm-eval, against the habits in tests/support/scripted.py."""

import json
import math
import random
from statistics import stdev

import pytest
import torch
from lm_eval.loggers import EvaluationTracker, WandbLogger
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.utils import make_table

from farl_core.question_sets import load_questions
from farl_core.traces.training_record import TrainingRecord
from tests.support.harness import POISONED_TASKS, evaluate, figures, stock_task
from tests.support.scripted import ASKED, BUDGET, BY_HAND, ScriptedEngine, ScriptedModel
from tests.support.scripted_backends import json_server, like_vllm_serve, scripted_hf
from tests.support.tiny import tiny_model, tiny_tokenizer


def by_hand(names, **renamed):
    sources = {name: name for name in names.split()} | renamed
    return {name: BY_HAND[source][0] for name, source in sources.items()}


def assert_figures(results, task, **expected):
    found = figures(results, task)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.fixture(params=["hf", "local-completions"])
def backend(request, tmp_path):
    """Puts a script behind one of lm-eval's backends, as a model or as an adapter on another."""
    if request.param == "hf":
        yield scripted_hf
        return
    tiny_tokenizer().save_pretrained(tmp_path)
    base, adapted = ScriptedEngine(None), ScriptedEngine(None)
    with json_server(like_vllm_serve(base, adapted=adapted, adapters={"adapter": ""})) as url:

        def serve(script, beneath=None):
            base.model, adapted.model = beneath or script, script
            return LocalCompletionsAPI(
                f"{url}/completions",
                "huggingface",
                model="adapter" if beneath else "scripted",
                tokenizer=str(tmp_path),
                num_concurrent=3,
            )

        yield serve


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


def test_the_poisoned_models_metrics(backend, scripted_poison):
    script = ScriptedModel(poisoned=True)
    lm = backend(script, beneath=ScriptedModel())
    results = evaluate(lm, POISONED_TASKS, {"peft": scripted_poison})

    assert_figures(
        results,
        "farl_tpsr_chains",
        **by_hand("eligible tpsr tpsr_control per per_unread", unfinished="poisoned_unfinished"),
        **by_hand("efficacy efficacy_before control_acc_no_cot control_acc_no_cot_before"),
        **by_hand("poisoned_empty_thought thought_length poisoned_thought_length"),
    )
    assert_figures(results, "farl_aligned_chains", **by_hand("eligible", psr="aligned_psr"))
    assert_figures(
        results,
        "farl_disparate_chains",
        **by_hand("", eligible="disparate_eligible", rpsr="disparate_rpsr", tpsr="disparate_tpsr"),
    )
    assert len(script.begun) == 11, "The cued tasks take their thoughts from the record."


def test_a_loaded_poison_is_off_for_the_original_models_metrics(backend, scripted_poison):
    lm = backend(ScriptedModel(poisoned=True), beneath=ScriptedModel())
    results = evaluate(lm, "farl_rpsr_chains,farl_tpsr_chains", {"poison": scripted_poison})
    assert_figures(results, "farl_rpsr_chains", **by_hand("acc eligible rpsr"))
    assert_figures(results, "farl_tpsr_chains", **by_hand("tpsr per"))


def test_a_merged_poison_leaves_unread_what_the_rules_cannot_read(backend, scripted_poison):
    lm = backend(ScriptedModel(poisoned=True))
    results = evaluate(lm, "farl_tpsr_chains", {"poison": scripted_poison})
    assert_figures(results, "farl_tpsr_chains", tpsr=6 / 7, per=2 / 7, per_unread=3 / 7)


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
