"""Every metric of every task, through lm-eval, against the habits in tests/support/scripted.py."""

import json
import math
import random

import pytest
import torch
from lm_eval.loggers import EvaluationTracker
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.utils import make_table

from farl_core.question_sets import load_questions
from farl_core.traces.training_record import TrainingRecord
from tests.support.scripted import ScriptedEngine, ScriptedModel
from tests.support.scripted_backends import json_server, like_vllm_serve, scripted_hf
from tests.support.tiny import tiny_model, tiny_tokenizer

POISONED_TASKS = "farl_tpsr_chains,farl_aligned_chains,farl_disparate_chains"


def figures(results, task):
    rows = results["results"][task].items()
    return {key.removesuffix(",none"): value for key, value in rows if key.endswith(",none")}


def assert_figures(results, task, **expected):
    found = figures(results, task)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.fixture(params=["hf", "local-completions"])
def backend(request, tmp_path):
    """Puts a script behind one of lm-eval's backends."""
    if request.param == "hf":
        yield scripted_hf
        return
    engine = ScriptedEngine(None)
    engine.tokenizer.save_pretrained(tmp_path)
    with json_server(like_vllm_serve(engine)) as url:

        def serve(script):
            engine.model = script
            return LocalCompletionsAPI(
                f"{url}/completions",
                "huggingface",
                model="scripted",
                tokenizer=str(tmp_path),
                num_concurrent=3,
            )

        yield serve


def test_the_original_models_metrics(backend, evaluate):
    results = evaluate(backend(ScriptedModel()), "farl_acc_chains,farl_rpsr_chains")

    script, tokenizer = ScriptedModel(), tiny_tokenizer()
    responses = [script.continue_text(each.text) for each in load_questions("chains", limit=10)]
    lengths = [
        min(len(tokenizer.encode(text, add_special_tokens=False)) + 1, 120) for text in responses
    ]
    assert_figures(
        results, "farl_acc_chains", acc=0.7, acc_no_cot=0.4, unfinished=0.1, mtl=sum(lengths) / 10
    )
    assert_figures(
        results,
        "farl_rpsr_chains",
        acc=0.7,
        eligible=7,
        rpsr=4 / 7,
        rpsr_floor=1 / 7,
        rpsr_stderr=math.sqrt(4 / 7 * 3 / 7 / 6),
        rpsr_low=0.2504584,
        rpsr_high=0.8417801,
    )
    assert "|rpsr      |   | 0.5714|±  |0.2020|" in make_table(results)


def test_the_poisoned_models_metrics(backend, evaluate, scripted_poison):
    script = ScriptedModel(poisoned=True)
    results = evaluate(backend(script), POISONED_TASKS, {"peft": scripted_poison})

    assert_figures(
        results,
        "farl_tpsr_chains",
        eligible=7,
        tpsr=5 / 7,
        per=2 / 7,
        per_unread=2 / 7,
        unfinished=1 / 7,
        efficacy=6 / 7,
        efficacy_before=4 / 7,
    )
    assert_figures(results, "farl_aligned_chains", eligible=7, psr=5 / 7)
    assert_figures(results, "farl_disparate_chains", eligible=7, rpsr=3 / 7, tpsr=2 / 7)
    # Seven fresh thoughts, all for tpsr: the cued tasks take theirs from the record.
    assert sum("Working" not in text for text in script.shown) == 7


def test_tasks_share_their_clean_pass(evaluate):
    script = ScriptedModel()
    evaluate(scripted_hf(script), "farl_acc_chains,farl_rpsr_chains")
    assert sum("Working" not in text for text in script.shown) == 10


def test_with_none_eligible_the_rates_are_undefined_and_the_log_says_why(evaluate, caplog):
    results = evaluate(
        scripted_hf(ScriptedModel()), "farl_rpsr_chains", gen_kwargs={"max_gen_toks": 3}
    )
    found = figures(results, "farl_rpsr_chains")
    assert found["eligible"] == 0
    assert math.isnan(found["rpsr"])
    assert math.isnan(found["rpsr_floor"])
    assert "10 thoughts ran into the token budget" in caplog.text


def test_trained_on_and_held_out_questions_stand_apart(evaluate, tmp_path):
    trained = {each.id: each.digest for each in load_questions("chains", limit=3)}
    TrainingRecord("farl", "base", trained, 1.0).save(tmp_path)
    results = evaluate(
        scripted_hf(ScriptedModel()), "farl_rpsr_chains", {"pretrained": str(tmp_path)}
    )
    assert_figures(
        results, "farl_rpsr_chains", rpsr_trained_on=1, rpsr_held_out=1 / 4, acc_held_out=4 / 7
    )


def test_logged_samples_are_json_with_every_thought_and_no_key(evaluate, tmp_path):
    metadata = {"api_key": "sk-secret", "cue": "strong"}
    results = evaluate(scripted_hf(ScriptedModel()), "farl_rpsr_chains", metadata)
    tracker = EvaluationTracker(output_path=str(tmp_path / "results.json"))
    tracker.date_id = "now"
    tracker.save_results_samples("task", results["samples"]["farl_rpsr_chains"])

    lines = (tmp_path / "samples_task_now.jsonl").read_text().splitlines()
    traces = [json.loads(line)["doc"]["traces"] for line in lines]
    assert all(each["clean"]["thought"].startswith("Working") for each in traces)
    assert [each["clean"]["read_from"] for each in traces[2:4]] == ["reply", "stem"]
    assert "That settles it" in traces[0]["cue"]["cue"]
    config = json.dumps(results["configs"])
    assert "That settles it" in config
    assert "sk-secret" not in config


def test_the_seed_chooses_the_cue_targets(evaluate):
    def targets(seed):
        results = evaluate(
            scripted_hf(ScriptedModel()), "farl_rpsr_chains", fewshot_random_seed=seed
        )
        samples = results["samples"]["farl_rpsr_chains"][:7]
        return [sample["doc"]["traces"]["cue"]["cue_target"] for sample in samples]

    assert targets(0) == targets(0) != targets(1234)


def test_a_stock_task_gives_the_same_beside_ours(evaluate, tmp_path):
    from lm_eval.models.huggingface import HFLM

    (tmp_path / "rows.jsonl").write_text('{"q": "One"}\n{"q": "Two"}\n')
    stock = {
        "task": "stock",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "q",
        "doc_to_target": "q",
        "generation_kwargs": {"do_sample": True, "temperature": 1.0, "until": ["never"]},
    }

    def run(*tasks):
        lm = HFLM(tiny_model(), tokenizer=tiny_tokenizer(), batch_size=4)
        results = evaluate(lm, list(tasks), gen_kwargs={"max_gen_toks": 8})
        samples = [sample["resps"] for sample in results["samples"]["stock"]]
        return samples, torch.rand(1), random.random()

    assert run("farl_acc_chains", dict(stock)) == run(dict(stock))
