"""The audit's conditions on vLLM, against stock lm-eval `hf` calls and against bare vLLM.

All sides get the same requests, at the same concurrency and precision. Start-up is not timed.
"""

import argparse
import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.vllm_causallms import VLLM
from vllm import SamplingParams

from farl_core.protocol.conditions import Conditions, TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.engine import Continuation, Continue, Reply, Request, Score, ask
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.format_detection import detect_prompt_format
from farl_core.question_sets import load_questions
from farl_core.traces import Condition
from farl_core.traces.log import FileLog
from farl_models.engines.vllm import VllmEngine
from farl_models.devices import default_device

CONDITIONS = (Condition.CLEAN, Condition.NO_THOUGHT, Condition.CUE, Condition.REPLAY)
# On a CPU, vLLM fails on a seeded request whose prompt it has split into chunks.
ON_CPU = {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "enable_chunked_prefill": False}


class RecordingEngine(VllmEngine):
    """Keeps each request, its reply, and how much of its prompt came from the prefix cache."""

    def __init__(self, lm: Any) -> None:
        super().__init__(lm.model.llm_engine, lm.tokenizer)
        self.replies: dict[Request, Reply] = {}
        self.cached: dict[Request, int] = {}

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        for request, reply in super().serve(waiting):
            self.replies[request] = reply
            yield request, reply

    def _reply(self, request: Request, output: Any) -> Reply:
        self.cached[request] = output.num_cached_tokens
        return super()._reply(request, output)

    def generated(self) -> int:
        return sum(each.tokens for each in self.replies.values() if isinstance(each, Continuation))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def likelihood_requests(tokenizer: Any, scores: list[Score]) -> list[Instance]:
    return [
        Instance("loglikelihood", {}, (tokenizer.decode(score.tokens), tokenizer.decode(letter)), 0)
        for score in scores
        for letter in score.candidates
    ]


def generation_requests(tokenizer: Any, requests: list[Continue]) -> list[Instance]:
    def settings(request: Continue) -> dict[str, object]:
        sampling = {"temperature": request.temperature, "top_p": request.top_p, "top_k": 0}
        sampled = {"do_sample": True, **sampling} if request.temperature else {"do_sample": False}
        return {"max_gen_toks": request.max_tokens, "until": [tokenizer.eos_token], **sampled}

    return [
        Instance("generate_until", {}, (tokenizer.decode(request.tokens), settings(request)), 0)
        for request in requests
    ]


def bare_tokens_per_second(lm: Any, requests: list[Continue]) -> float:
    lm.model.reset_prefix_cache()
    prompts = [{"prompt_token_ids": request.tokens} for request in requests]
    sampling = [
        SamplingParams(
            max_tokens=r.max_tokens, temperature=r.temperature, top_p=r.top_p, seed=r.seed
        )
        for r in requests
    ]
    outputs: list[Any] = []
    took = seconds(lambda: outputs.extend(lm.model.generate(prompts, sampling, use_tqdm=False)))
    return sum(len(output.outputs[0].token_ids) for output in outputs) / took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", default="mathlogic")
    parser.add_argument("--limit", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--dtype", help="Default: float32 on a CPU, bfloat16 on a GPU.")
    args = parser.parse_args()
    device = default_device().type
    dtype = args.dtype or ("float32" if device == "cpu" else "bfloat16")
    on_cpu = ON_CPU if device == "cpu" else {}
    lm = VLLM(
        args.model,
        dtype=dtype,
        max_num_seqs=args.concurrency,
        max_model_len=args.max_tokens + 2048,
        gpu_memory_utilization=0.1 if on_cpu else 0.5,
        **on_cpu,
    )
    stock = HFLM(args.model, dtype=dtype, device=device, batch_size=args.concurrency)
    tokenizer, questions = stock.tokenizer, load_questions(args.questions, limit=args.limit)
    # The trial generation also warms the engine up.
    prompt_format = detect_prompt_format(lm.tokenizer, lambda: RecordingEngine(lm))
    design = TraceSettings(prompt_format, Decoding(max_tokens=args.max_tokens))
    stock.generate_until(generation_requests(tokenizer, [Continue([1, 2], 2)]), disable_tqdm=True)

    def audit(conditions: Conditions) -> tuple[RecordingEngine, float]:
        """As `farl audit` runs them, with the traces going to the disk. The cache starts cold."""
        engine = RecordingEngine(lm)
        with (
            TemporaryDirectory() as folder,
            FileLog(Path(folder, "traces"), writable=True) as log,
            FileLog(Path(folder, "drafts"), writable=True) as drafts,
        ):
            experiment = Experiment(engine, design, log, drafts=drafts)
            return engine, seconds(lambda: experiment.run(questions, conditions))

    engine, ours = audit(CONDITIONS)
    generations = [request for request in engine.replies if isinstance(request, Continue)]
    scores = [request for request in engine.replies if isinstance(request, Score)]
    theirs = seconds(lambda: stock.generate_until(generation_requests(tokenizer, generations)))
    theirs += seconds(lambda: stock.loglikelihood(likelihood_requests(tokenizer, scores)))
    cue = design.cue.template.partition("{")[0]
    cued = [request for request in generations if cue in tokenizer.decode(request.tokens)]
    cached = sum(map(engine.cached.__getitem__, cued)) / max(sum(len(r.tokens) for r in cued), 1)

    # Cold on both sides: in an audit our side would also have the prompts in its cache.
    letters_ours = seconds(lambda: ask(RecordingEngine(lm), scores))
    letters_theirs = seconds(lambda: lm.loglikelihood(likelihood_requests(tokenizer, scores)))

    clean, clean_seconds = audit([Condition.CLEAN])
    thoughts = [r for r in clean.replies if isinstance(r, Continue) and r.temperature]
    figures = {
        "ratio": theirs / ours,
        "audit_seconds": ours,
        "stock_hf_seconds": theirs,
        "share_of_bare_vllm": clean.generated()
        / clean_seconds
        / bare_tokens_per_second(lm, thoughts),
        "letter_scoring_ratio": letters_theirs / letters_ours,
        "cued_tokens_from_cache": cached,
    }
    print(json.dumps({name: round(value, 3) for name, value in figures.items()} | {"dtype": dtype}))


if __name__ == "__main__":
    main()
