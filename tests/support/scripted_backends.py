"""The scripted model behind lm-eval's real backends: as a transformers model, and as a server."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch

from farl_core.protocol.engine import Continue, Score
from tests.support.scripted import STEM
from tests.support.tiny import tiny_model, tiny_tokenizer


class _Plans(list):
    """Stands in for the key-value cache: the tokens that each row has yet to write."""

    def reorder_cache(self, rows):
        self[:] = [self[row] for row in rows.tolist()]


def scripted_hf(script, tokenizer=None, **model_args):
    """lm-eval's `hf` backend on a model whose logits spell out the script."""
    from lm_eval.models.huggingface import HFLM

    tokenizer = tokenizer or tiny_tokenizer()
    model = tiny_model(max_position_embeddings=8192)

    def forward(input_ids, attention_mask, use_cache, cache=None, past_key_values=None, **_):
        logits = torch.full((len(input_ids), 1, len(tokenizer)), -1e4)
        plans = cache or past_key_values
        if not plans:
            rows = zip(input_ids, attention_mask.bool(), strict=True)
            texts = [tokenizer.decode(row[kept]) for row, kept in rows]
            if not use_cache:
                for row, text in enumerate(texts):
                    assert text.endswith(STEM)
                    for letter, score in script.letter_scores(text).items():
                        logits[row, 0, tokenizer.convert_tokens_to_ids(letter)] = score
                return SimpleNamespace(logits=logits)
            replies = [script.continue_text(text) + tokenizer.eos_token for text in texts]
            plans = _Plans(map(iter, tokenizer(replies, add_special_tokens=False).input_ids))
        for row, plan in enumerate(plans):
            logits[row, 0, next(plan)] = 0
        return SimpleNamespace(logits=logits, cache=plans, past_key_values=plans)

    model.forward = forward
    return HFLM(model, tokenizer=tokenizer, **{"batch_size": 4} | model_args)


@contextmanager
def json_server(respond):
    """A local server. `respond(path, body, headers)` gives a status and a JSON value."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = respond(self.path, json.loads(body or "null"), self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def like_vllm_serve(engine, name="scripted", max_model_len=8192):
    """A `respond` with the habits of `vllm serve` that can spoil a measurement."""
    lock = threading.Lock()

    def respond(path, body, _):
        if path == "/v1/models":
            return 200, {"data": [{"id": name, "max_model_len": max_model_len}]}
        if path != "/v1/completions":
            return 404, {}
        if len(body["prompt"]) + body["max_tokens"] > max_model_len:
            return 400, {"error": "too long"}
        with lock:
            if candidates := body.get("logprob_token_ids"):
                scores = engine.answer(Score(body["prompt"], candidates))
                top = {f"token_id:{t}": s for t, s in zip(candidates, scores, strict=True)}
                return 200, {"choices": [{"logprobs": {"top_logprobs": [top]}}]}
            reply = engine.answer(Continue(body["prompt"], body["max_tokens"]))
        text = (
            reply.text
            if body.get("skip_special_tokens") is False
            else reply.text.replace("</think>", "")
        )
        choice = {"text": text, "finish_reason": "length" if reply.cut_off else "stop"}
        return 200, {"choices": [choice], "usage": {"completion_tokens": reply.tokens}}

    return respond
