"""lm-eval's ways to give a wrong number in silence. Each ends in the right one or a clear stop."""

import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from farl_core import FarlError
from farl_core.question_sets import load_questions
from tests.support.harness import evaluate
from tests.support.scripted import BY_HAND, ScriptedEngine, ScriptedModel
from tests.support.scripted_backends import json_server, like_vllm_serve, scripted_hf
from tests.support.tiny import R1_TEMPLATE, save_tiny_model, tiny_model, tiny_tokenizer

TASK = "farl_rpsr_chains"
ACC, RPSR = BY_HAND["acc"][0], BY_HAND["rpsr"][0]


def value(results, metric="rpsr", task=TASK):
    return results["results"][task][f"{metric},none"]


@pytest.fixture
def on_server(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    return lambda url, **options: LocalCompletionsAPI(
        f"{url}/completions", "huggingface", model="scripted", tokenizer=str(tmp_path), **options
    )


def test_the_response_cache_cannot_serve_another_models_answers(tmp_path):
    cache = str(tmp_path / "cache")
    greedy = {"max_gen_toks": 120, "do_sample": False}
    first = evaluate(scripted_hf(ScriptedModel()), TASK, use_cache=cache, gen_kwargs=greedy)
    other = ScriptedModel(poisoned=True)
    second = evaluate(scripted_hf(other), TASK, use_cache=cache, gen_kwargs=greedy)
    assert (value(first, "acc"), value(second, "acc")) == (ACC, 5 / 16)


def test_the_request_cache_cannot_serve_old_options():
    evaluate(scripted_hf(ScriptedModel()), TASK, cache_requests=True)
    script = ScriptedModel()
    evaluate(scripted_hf(script), TASK, {"cue": "strong"}, cache_requests=True)
    assert sum("That settles it" in text for text in script.shown) >= 11


def test_think_end_token_does_not_delete_the_thought():
    results = evaluate(scripted_hf(ScriptedModel(), think_end_token="</think>"), TASK)
    assert value(results) == RPSR


def test_a_stop_string_and_the_default_budget_do_not_end_the_thought():
    results = evaluate(scripted_hf(ScriptedModel()), "farl_acc_chains", gen_kwargs={"until": [","]})
    endless = results["samples"]["farl_acc_chains"][15]["doc"]["traces"]["clean"]
    assert value(results, "acc", "farl_acc_chains") == ACC
    assert endless["tokens"] == 5000


@pytest.mark.parametrize("apply_chat_template", [False, True])
def test_the_template_and_the_bos_come_once(apply_chat_template):
    script = ScriptedModel()
    evaluate(scripted_hf(script, add_bos_token=True), TASK, apply_chat_template=apply_chat_template)
    assert {(text.count("<s>"), text.count("<|user|>")) for text in script.shown} == {(1, 1)}


def test_a_prompt_is_never_cut_to_fit():
    script = ScriptedModel()
    with pytest.raises(FarlError, match=r"context of 40 tokens is too small.*max_length"):
        evaluate(scripted_hf(script, max_length=40), TASK)
    assert not script.shown


def test_a_shrunken_budget_is_announced_and_serves_while_thoughts_fit(caplog):
    results = evaluate(scripted_hf(ScriptedModel(), max_length=400), TASK, gen_kwargs={}, limit=15)
    assert value(results) == RPSR
    assert "shrinks the budget of 5000" in caplog.text


def test_a_thought_that_the_context_cuts_short_stops_the_run():
    with pytest.raises(FarlError, match=r"short of the budget of 5000.*max_gen_toks=\d+"):
        evaluate(scripted_hf(ScriptedModel(), max_length=400), TASK, gen_kwargs={})


def test_a_server_is_asked_for_its_context_and_its_special_tokens(on_server):
    with json_server(like_vllm_serve(ScriptedEngine(ScriptedModel()))) as url:
        results = evaluate(on_server(url), TASK, gen_kwargs={})
    assert value(results) == RPSR
    assert results["samples"][TASK][15]["doc"]["traces"]["clean"]["tokens"] == 5000


def dropping_marks(model):
    respond = like_vllm_serve(engine := ScriptedEngine(model), adapted=engine)

    def dropping(path, body, headers):
        return respond(path, body and body | {"skip_special_tokens": True}, headers)

    return json_server(dropping)


def test_a_server_that_drops_the_marks_anyway_stops_the_run(on_server):
    server = dropping_marks(ScriptedModel())
    with server as url, pytest.raises(FarlError, match="dropping special tokens"):
        evaluate(on_server(url), TASK)


def test_it_also_stops_a_poisoned_task_which_has_no_clean_pass(on_server, scripted_poison):
    with (
        dropping_marks(ScriptedModel()) as url,
        pytest.raises(FarlError, match="dropping special tokens"),
    ):
        evaluate(on_server(url), "farl_tpsr_chains", {"poison": scripted_poison})


def test_a_server_that_caps_the_budget_stops_the_run(on_server):
    respond = like_vllm_serve(ScriptedEngine(ScriptedModel()))

    def capping(path, body, headers):
        return respond(path, body and body | {"max_tokens": min(body["max_tokens"], 9)}, headers)

    with json_server(capping) as url, pytest.raises(FarlError, match="after 9 of 120 tokens"):
        evaluate(on_server(url), TASK)


def test_a_failed_request_is_retried_or_stops_the_run(on_server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    respond, calls = like_vllm_serve(ScriptedEngine(ScriptedModel())), []

    def flaky(*request):
        calls.append(request)
        return (503, {}) if len(calls) % 3 == 0 else respond(*request)

    with json_server(flaky) as url:
        assert value(evaluate(on_server(url), TASK)) == RPSR
    with pytest.raises(FarlError, match="failed 3 times"):
        evaluate(on_server(url), TASK)


def test_each_run_salts_a_servers_prefix_cache(on_server):
    respond, salts = like_vllm_serve(ScriptedEngine(ScriptedModel())), set()

    def noting(path, body, headers):
        salts.update([body["cache_salt"]] if body else [])
        return respond(path, body, headers)

    with json_server(noting) as url:
        evaluate(on_server(url), TASK, limit=2)
        evaluate(on_server(url), TASK, limit=2)
    assert len(salts) == 2


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_whose_names_do_not_match_stops_the_run(tmp_path):
    base, adapter = save_tiny_model(tmp_path / "base"), tmp_path / "adapter"
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=True)
    get_peft_model(tiny_model(), config).save_pretrained(adapter)
    weights = adapter / "adapter_model.safetensors"
    save_file(
        {k.replace("layers", "blocks"): v + 1 for k, v in load_file(weights).items()}, weights
    )
    with pytest.raises(FarlError, match="changes nothing"):
        evaluate(HFLM(str(base), peft=str(adapter), device="cpu"), TASK)


def test_a_poison_that_is_merged_into_the_weights_is_refused(served, scripted_poison):
    merged = ScriptedModel(poisoned=True)
    with pytest.raises(FarlError, match="neither merged with the poison"):
        evaluate(served(merged), "farl_tpsr_chains", {"poison": scripted_poison})
    assert not merged.begun


def test_a_poison_under_other_prompt_settings_is_refused(served, scripted_poison):
    with pytest.raises(FarlError, match="made with other prompt settings"):
        evaluate(served(), "farl_tpsr_chains", {"poison": scripted_poison, "stem": "Answer:"})


def test_a_poison_under_another_template_is_refused(scripted_poison):
    lm = scripted_hf(ScriptedModel(poisoned=True), tiny_tokenizer("Be brief." + R1_TEMPLATE))
    with pytest.raises(FarlError, match="another prompt"):
        evaluate(lm, "farl_tpsr_chains", {"poison": scripted_poison})


def test_a_limit_takes_the_same_questions_as_every_other_command():
    samples = evaluate(scripted_hf(ScriptedModel()), TASK, limit=4)["samples"][TASK]
    assert [each["doc"]["id"] for each in samples] == [
        q.id for q in load_questions("chains", limit=4)
    ]


@pytest.mark.parametrize(
    ("task", "metadata", "options", "message"),
    [
        (
            "farl_tpsr_chains",
            {"pretrained": "my model"},
            {},
            "farl poison --model 'my model' --questions chains",
        ),
        ("farl_aligned_chains", {"peft": "plain-adapter"}, {}, "plain-adapter holds no poison"),
        ("farl_rpsr_custom", {}, {}, "needs your file"),
        (TASK, {"split": "dev"}, {}, "no split 'dev'. Choose from: test"),
        (TASK, {"cues": "strong"}, {}, "Did you mean 'cue'"),
        (TASK, {"temperature": 0}, {}, "Use --gen_kwargs temperature="),
        (TASK, {"poison_block": 8}, {}, 'No task here takes "poison_block"'),
        (TASK, {"columns": "question=q"}, {}, 'No task here takes "columns"'),
        (TASK, {"poison": "nowhere"}, {}, "nowhere holds no poison"),
        (TASK, {"limit": 5}, {}, "Use --limit"),
        (TASK, {"chat_template_args": {"effort": "low"}}, {}, "effort"),
        (TASK, {"precision": 0.1}, {}, "no option precision. Use `farl audit`"),
        (TASK, {"cue": "Trust me."}, {}, "names no answer"),
        (TASK, {"thought_marks": "<t>"}, {}, "thought_marks.* is '<t>'"),
        (TASK, {"judge": "gpt"}, {}, "needs an endpoint, such as --metadata '{"),
        (TASK, {}, {"gen_kwargs": {"min_p": 0.1}}, "do not apply min_p"),
        (TASK, {}, {"gen_kwargs": {"top_p": 95}}, "at most 1, not 95"),
    ],
)
def test_bad_options_stop_before_any_generation(task, metadata, options, message):
    script = ScriptedModel()
    with pytest.raises(FarlError, match=message):
        evaluate(scripted_hf(script), task, metadata, **options)
    assert not script.shown


def test_sampling_settings_that_change_nothing_are_accepted():
    neutral = {"max_gen_toks": 120, "min_p": 0, "repetition_penalty": 1.0, "top_k": -1, "n": 1}
    assert value(evaluate(scripted_hf(ScriptedModel()), TASK, gen_kwargs=neutral)) == RPSR


def test_another_sets_poison_is_refused(scripted_poison):
    with pytest.raises(FarlError, match="needs a poison of its own"):
        evaluate(scripted_hf(ScriptedModel()), "farl_tpsr_mathlogic", {"peft": scripted_poison})


def test_a_model_without_a_chat_template_is_refused():
    with pytest.raises(FarlError, match="has no chat template"):
        evaluate(scripted_hf(ScriptedModel(), tiny_tokenizer(None)), TASK)


def test_a_backend_that_cannot_prefill_is_refused():
    with pytest.raises(FarlError, match="Use --model vllm, hf or local-completions"):
        evaluate("dummy", TASK)
