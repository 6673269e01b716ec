"""A completions server that is not vLLM: it takes the standard fields, and refuses any other."""

import threading

import torch

_STANDARD = {"model", "prompt", "max_tokens", "temperature", "top_p", "seed", "logprobs", "echo"}


def strict_completions(model, tokenizer, name, without=()):
    """A `respond` for `json_server`. It decodes greedily, and also refuses the fields `without`."""
    lock = threading.Lock()

    def respond(path, body, _):
        if path == "/v1/models":
            return 200, {"data": [{"id": name, "owned_by": "someone"}]}
        if path != "/v1/completions" or body["model"] != name:
            return 404, {}
        if unknown := body.keys() - (_STANDARD - {*without}):
            return 400, {"error": f"Unknown fields: {unknown}"}
        if body.get("logprobs", 0) > 5:
            return 400, {"error": "logprobs is at most 5."}
        with lock, torch.no_grad():
            return 200, _complete(model, tokenizer, body)

    return respond


def _complete(model, tokenizer, body):
    prompt = torch.tensor([body["prompt"]])
    mask, budget = torch.ones_like(prompt), body["max_tokens"]
    (whole,) = model.generate(prompt, attention_mask=mask, max_new_tokens=budget)
    new = whole[prompt.size(1) :]
    stopped = new[-1] == tokenizer.eos_token_id
    choice = {"text": tokenizer.decode(new[:-1] if stopped else new)}
    choice["finish_reason"] = "stop" if stopped else "length"
    if "logprobs" in body:
        logps = model(whole[None, :-1]).logits[0].log_softmax(-1)
        tops = [zip(*each.topk(body["logprobs"]), strict=True) for each in logps]
        first = 0 if body.get("echo") else prompt.size(1)
        own = [None, *logps[range(len(logps)), whole[1:]].tolist()]
        listed = [None, *({tokenizer.decode(n): float(p) for p, n in top} for top in tops)]
        choice["logprobs"] = {"token_logprobs": own[first:], "top_logprobs": listed[first:]}
    return {"choices": [choice], "usage": {"completion_tokens": len(new)}}
