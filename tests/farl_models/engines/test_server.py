"""A server's faults, against local ones that have them."""

import signal
import subprocess
import sys
import threading

import pytest
from peft import LoraConfig, get_peft_model

from farl_core import FarlError
from farl_core.protocol.engine import Continuation, Continue, Score, ask
from farl_core.services.endpoint import Endpoint
from farl_core.services.http import Server
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.runner import Runner
from farl_models.engines.server import ServerEngine
from farl_models.loading import ModelSource
from tests.support.scripted_backends import json_server
from tests.support.tiny import tiny_model, tiny_tokenizer

CARDS = {"data": [{"id": "m"}]}
NOT_AN_API = "did not answer like an OpenAI-compatible API"


def completion(text="A", tokens=2, finish_reason="stop"):
    choice = {"text": text, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"completion_tokens": tokens}}


def reply_to(request, body, cards=CARDS):
    with json_server(lambda path, *_: (200, cards if "models" in path else body)) as url:
        return ask(ServerEngine(Server(url), "m", tiny_tokenizer(), 2), [request])[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (completion("", tokens=0), "after 0 tokens, which is never scored"),
        (completion(finish_reason="abort"), "with 'abort'"),
        (completion(finish_reason="length"), "stopped after 2 of 8 tokens"),
        (b"", f"{NOT_AN_API} .the body"),
        (b"<html>", f"{NOT_AN_API} .the body"),
        ({}, f"{NOT_AN_API} .choices"),
        (completion() | {"choices": []}, f"{NOT_AN_API} .choices"),
        (completion() | {"usage": None}, f"{NOT_AN_API} .usage"),
        ({"choices": completion()["choices"]}, f"{NOT_AN_API} .usage"),
        (completion(text=None), f"{NOT_AN_API} .choices.0.text"),
    ],
)
def test_a_faulty_completion_is_never_scored(body, message):
    with pytest.raises(FarlError, match=message):
        reply_to(Continue([5], 8), body)


def test_llama_cpp_gets_its_own_fields_and_answers_in_its_own_form():
    letters, bodies = tiny_tokenizer().convert_tokens_to_ids(["A", "B"]), []
    listed = [{"token": "B", "logprob": -0.5}, {"token": "A", "logprob": -2.0}]
    reply = completion()
    reply["choices"][0]["logprobs"] = {"content": [listed[0] | {"top_logprobs": listed}]}

    def respond(_, body, __):
        bodies.append(body)
        return 200, reply | {"data": [{"id": "m", "owned_by": "llamacpp"}]}

    with json_server(respond) as url:
        engine = ServerEngine(Server(url), "m", tiny_tokenizer(), 1)
        assert ask(engine, [Score([5], letters), Continue([5], 8)])[0] == [-2.0, -0.5]
    assert bodies[-1].items() >= {"top_k": -1, "min_p": 0, "repeat_penalty": 1}.items()


def test_a_model_may_stop_at_once():
    assert reply_to(Continue([5], 8), completion("", tokens=1)) == Continuation("", 1, False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", NOT_AN_API),
        ({}, NOT_AN_API),
        ({"choices": [{"logprobs": {"top_logprobs": [{"token_id:7": None}]}}]}, NOT_AN_API),
        ({"choices": [{"logprobs": None}]}, "gives no log-probability for a letter"),
    ],
)
def test_nor_are_faulty_scores(body, message):
    with pytest.raises(FarlError, match=message):
        reply_to(Score([5], [7]), body)


@pytest.mark.parametrize("body", [b"", {}, {"choices": [{"message": {"content": []}}]}])
def test_nor_a_faulty_verdict_or_list_of_models(body):
    with pytest.raises(FarlError, match=NOT_AN_API):
        reply_to(Continue([5], 8), completion(), cards=body)
    with json_server(lambda *_: (200, body)) as url, pytest.raises(FarlError, match=NOT_AN_API):
        Endpoint(url, "judge").ask("Why?")


WAITING = """
import signal, sys
from farl_core.services.endpoint import Endpoint, rewrite_all
from farl_core.protocol.engine import Continue, run_jobs
from farl_core.services.http import Server
from farl_models.engines.server import ServerEngine

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
engine = ServerEngine(Server(sys.argv[1]), "m", None, 2)
outside = Endpoint(sys.argv[1], "m")

def job(request):
    yield request
"""


@pytest.mark.parametrize(
    "work",
    [
        "run_jobs(engine, [job(Continue([5], 8))])",
        "run_jobs(engine, [job(lambda: outside.ask('Why?'))])",
        "rewrite_all(['Why?'], outside.ask, 'paraphrases')",
    ],
    ids=["engine", "judge", "generator"],
)
def test_one_interrupt_ends_a_process_whose_server_hangs(work):
    asked, released = threading.Event(), threading.Event()

    def respond(path, *_):
        if "completions" in path:
            asked.set()
            released.wait()
        return 200, CARDS

    with json_server(respond) as url:
        command = [sys.executable, "-c", f"{WAITING}\nlist({work})", url]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        try:
            assert asked.wait(120)
            process.send_signal(signal.SIGINT)
            # torch's exit hooks turn the signal's exit status into 1.
            assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()
            released.set()


def test_nor_does_unloading_a_poison_from_it_hold_up_the_end(untrained, tmp_path):
    get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    released, unloading = threading.Event(), []

    def respond(path, *_):
        if "unload" in path:
            unloading.append("began")
            released.wait(60)
            unloading.append("ended")
        return 200, {"data": [{"id": str(untrained)}]} | completion()

    with json_server(respond) as url:
        options = EngineOptions(backend=Backend.SERVER, base_url=url)
        runner = Runner(ModelSource.find(str(untrained)), options)
        ask(runner.engine(), [Continue([5], 8, adapter=tmp_path)])
        runner.close()
        assert unloading == ["began"]
        released.set()


def test_adapters_load_on_demand_and_only_ours_are_unloaded(tmp_path):
    folders = [tmp_path / name for name in ("served", "new")]
    for folder in folders:
        get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)
    loaded = {"theirs": str(folders[0])}

    def respond(path, body, _):
        if path == "/v1/load_lora_adapter":
            loaded[body["lora_name"]] = body["lora_path"]
        elif path == "/v1/unload_lora_adapter":
            del loaded[body["lora_name"]]
        elif path == "/v1/completions":
            return 200, completion(loaded.get(body["model"], "base"))
        cards = [{"id": name, "root": root, "parent": "m"} for name, root in loaded.items()]
        return 200, {"data": [{"id": "m"}, *cards]}

    requests = [Continue([5], 8, adapter=each) for each in (None, *folders, folders[1])]
    with json_server(respond) as url:
        for beneath, own in ((False, folders[0]), (True, "base")):
            engine = ServerEngine(Server(url), "theirs", tiny_tokenizer(), 2, beneath=beneath)
            texts = [reply.text for reply in ask(engine, requests)]
            assert texts == list(map(str, (own, *folders, folders[1])))
            assert len(loaded) == 2
            engine.close()
            assert list(loaded) == ["theirs"]
