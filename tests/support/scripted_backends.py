"""The scripted model behind real backends: as a transformers model, and as a server."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import starmap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from farl_core.errors import as_flag
from farl_core.protocol.engine import Continue, Score
from tests.support.scripted import BUDGET, ScriptedEngine, ScriptedModel
from tests.support.tiny import tiny_model, tiny_tokenizer


class _Plans(list):
    """Stands in for the key-value cache: the logits that each row has yet to give."""

    def reorder_cache(self, rows):
        self[:] = [self[row] for row in rows.tolist()]


def _plan(script, tokenizer, text):
    """Each step's logits, by token. It is lazy, since a request for scores takes only one step."""
    if at_bracket := text.endswith("("):
        scores = script.letter_scores(text)
        yield {tokenizer.convert_tokens_to_ids(letter): scores[letter] for letter in scores}
    # The engine feeds a lone token, to see what the model's cache holds.
    reply = "" if text == tokenizer.eos_token else script.continue_text(text)
    tokens = tokenizer.encode(reply + tokenizer.eos_token, add_special_tokens=False)
    yield from ({token: 100.0} for token in tokens[at_bracket:])


def scripted_hf(script, tokenizer=None, **model_args):
    """lm-eval's `hf` backend on a model whose logits spell out the script."""
    import torch
    from lm_eval.models.huggingface import HFLM

    tokenizer = tokenizer or tiny_tokenizer()
    model = tiny_model(max_position_embeddings=8192)

    def forward(input_ids, attention_mask, cache=None, past_key_values=None, **_):
        plans = cache or past_key_values
        if not plans:
            rows = zip(input_ids, attention_mask.bool(), strict=True)
            plans = _Plans(_plan(script, tokenizer, tokenizer.decode(r[kept])) for r, kept in rows)
        logits = torch.full((len(input_ids), 1, len(tokenizer)), -30.0)
        for row, plan in enumerate(plans):
            for token, logit in next(plan).items():
                logits[row, 0, token] = logit
        return SimpleNamespace(logits=logits, cache=plans, past_key_values=plans)

    model.forward = forward
    return HFLM(model, tokenizer=tokenizer, **{"batch_size": 4} | model_args)


@contextmanager
def json_server(respond):
    """A local server. `respond(path, body, headers)` gives a status, and JSON or bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = respond(self.path, json.loads(body or "null"), self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def like_vllm_serve(engine, name="scripted", max_model_len=8192, adapted=None, adapters=None):
    """A `respond` with the habits of `vllm serve` that can spoil a measurement.

    With an engine `adapted`, it loads adapters, and that engine answers for them. `adapters` holds
    the folders of those that are loaded, by name.
    """
    lock, adapters = threading.Lock(), {} if adapters is None else adapters

    def respond(path, body, _):
        if path == "/v1/models":
            cards = [{"id": each, "parent": name, "root": adapters[each]} for each in adapters]
            return 200, {
                "data": [{"id": name, "owned_by": "vllm", "max_model_len": max_model_len}, *cards]
            }
        if path == "/v1/load_lora_adapter" and adapted:
            if not (body and Path(body["lora_path"], "adapter_model.safetensors").is_file()):
                return 400, {"error": "no adapter"}
            adapters[body["lora_name"]] = body["lora_path"]
            return 200, {}
        if path == "/v1/unload_lora_adapter" and adapted:
            del adapters[body["lora_name"]]
            return 200, {}
        if path != "/v1/completions" or body["model"] not in (name, *adapters):
            return 404, {}
        if len(body["prompt"]) + body["max_tokens"] > max_model_len:
            return 400, {"error": "too long"}
        with lock:
            return 200, _complete(
                engine if body["model"] == name else adapted, body, adapters.get(body["model"])
            )

    return respond


def _complete(engine, body, adapter=None):
    if candidates := body.get("logprob_token_ids"):
        scores = engine.answer(Score(body["prompt"], candidates, adapter))
        top = {f"token_id:{token}": each for token, each in zip(candidates, scores, strict=True)}
        return {"choices": [{"logprobs": {"top_logprobs": [top]}}]}
    reply = engine.answer(Continue(body["prompt"], body["max_tokens"], adapter=adapter))
    keeps_marks = body.get("skip_special_tokens") is False
    text = reply.text if keeps_marks else reply.text.replace("</think>", "")
    choice = {"text": text, "finish_reason": "length" if reply.cut_off else "stop"}
    return {"choices": [choice], "usage": {"completion_tokens": reply.tokens}}


@contextmanager
def scripted_server(model):
    """The scripted model as a `vllm serve` of this model folder, for `farl audit` and `poison`.

    A poison does train on the folder's weights, but what it achieves is the script's. It gives the
    `options` or `flags` that reach it, its two scripts, and the `adapters` that it has loaded.
    """
    from transformers import AutoTokenizer

    tokenizer, adapters = AutoTokenizer.from_pretrained(model), {}
    original = ScriptedEngine(ScriptedModel(), tokenizer)
    poisoned = ScriptedEngine(original.adapted, tokenizer)
    respond = like_vllm_serve(original, str(model), adapted=original, adapters=adapters)
    in_training = "farl_models.poisoning.teacher.TransformersEngine"
    with json_server(respond) as url, mock.patch(in_training, return_value=poisoned):
        options = {"base_url": url, "max_tokens": BUDGET, "poison_efficacy": 0.5}
        yield SimpleNamespace(
            options=options,
            flags=" ".join(starmap(as_flag, options.items())),
            original=original.model,
            poisoned=poisoned.model,
            adapters=adapters,
        )
