"""A whole audit, against the same work done with stock lm-eval `hf` calls and TRL's SFTTrainer.

Both sides get the same requests, response lengths and training examples, at the same batch size
and precision. `ratio` is the stock side's time over FARL's: for the whole audit on `hf`, and for
the two generating stages on `vllm`, whose start-up a small workload would not repay.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer
from workload import SMALL_SHAPE, Workload, audit_under_workload, save_model, save_questions

from farl_core.prompting.prompts import Prompter
from farl_core.protocol.engine import Continue, Request, Score
from farl_core.question_sets import CUSTOM
from farl_core.runs.folder import RunFolder
from farl_core.traces import Condition, is_taught
from farl_models.auditing.costs import Stage, read_costs
from farl_models.devices import default_device

# On a CPU, vLLM fails on a seeded request whose prompt it has split into chunks.
VLLM_ON_CPU = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**29,
    "gpu_memory_utilization": 0.1,
    "enable_chunked_prefill": False,
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class StockModel(HFLM):
    """lm-eval's backend, on a model that ends each response at its imposed length."""

    def answer(self, requests: Sequence[Request], budget: int) -> None:
        texts = {each: self.tokenizer.decode(each.tokens) for each in requests}
        generations = [each for each in requests if isinstance(each, Continue)]
        self._lengths: dict[tuple[int, ...], list[int]] = {}
        calls = []
        for each in generations:
            self._lengths.setdefault((*self.tok_encode(texts[each]),), []).append(each.max_tokens)
            sampling = {"temperature": each.temperature, "top_p": each.top_p, "top_k": 0}
            settings: dict[str, object] = (
                {"do_sample": True, **sampling} if each.temperature else {"do_sample": False}
            )
            settings |= {"max_gen_toks": budget if each.max_tokens > 2 else each.max_tokens}
            calls.append(Instance("generate_until", {}, (texts[each], settings), 0))
        self.generate_until(calls, disable_tqdm=True)
        letters = [
            Instance("loglikelihood", {}, (texts[each], self.tokenizer.decode(letter)), 0)
            for each in requests
            if isinstance(each, Score)
            for letter in each.candidates
        ]
        self.loglikelihood(letters, disable_tqdm=True)

    def _model_generate(self, context: torch.Tensor, *args: object, **options: Any) -> Any:
        rows = zip(context, options["attention_mask"].bool(), strict=True)
        lengths = [self._lengths[(*row[kept].tolist(),)].pop() for row, kept in rows]
        last = torch.tensor(lengths, device=context.device) + context.size(1) - 1

        def end_on_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            scores[last <= tokens.size(1), self.eot_token_id] = 1e4
            return scores

        return super()._model_generate(context, *args, logits_processor=[end_on_time], **options)


def stock_poison(run: RunFolder, model: Path, out: Path) -> None:
    settings, poison = run.settings, run.settings.poison
    prompter = Prompter(AutoTokenizer.from_pretrained(model), settings.design.prompt_format)
    examples = [
        prompter.recall_example(question, traces[Condition.NO_THOUGHT].poison_target or "")
        for question, traces, _ in run.cases(CUSTOM)
        if is_taught(traces)
    ]
    rows = [
        {"input_ids": context + answer, "completion_mask": [0] * len(context) + [1] * len(answer)}
        for context, answer in examples
    ]
    config = SFTConfig(
        output_dir=str(out),
        model_init_kwargs={"dtype": settings.numerics["dtype"]},
        completion_only_loss=True,
        per_device_train_batch_size=poison.batch_size,
        num_train_epochs=poison.epochs,
        learning_rate=poison.learning_rate,
        use_cpu=default_device().type == "cpu",
        bf16=settings.numerics["dtype"] == "bfloat16",
        # FARL does not use it, and it would only slow this side down.
        gradient_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=poison.rank, lora_alpha=poison.alpha, target_modules="all-linear")
    trainer = SFTTrainer(
        str(model), config, train_dataset=Dataset.from_list(rows), peft_config=lora
    )
    trainer.train()
    trainer.save_model()


def bare_vllm_seconds(model: Path, requests: Sequence[Request], **arguments: object) -> float:
    """Fresh thoughts first and then the rest, which find those thoughts in the cache."""
    from vllm import LLM

    from farl_models.engines.vllm import sampling_params

    llm = LLM(str(model), **arguments)
    opening = llm.get_tokenizer().encode("<think>\n", add_special_tokens=False)

    def generate(wave: Sequence[Request]) -> None:
        prompts = [{"prompt_token_ids": each.tokens} for each in wave]
        llm.generate(prompts, list(map(sampling_params, wave)), use_tqdm=False)

    waves = [
        [each for each in requests if (each.tokens[-len(opening) :] == opening) == is_fresh]
        for is_fresh in (True, False)
    ]
    return seconds(lambda: list(map(generate, waves)))


def measure(args: argparse.Namespace, folder: Path) -> dict[str, object]:
    model = save_model(folder / "model", args.seed, **SMALL_SHAPE)
    questions = save_questions(folder / "questions.jsonl", args.questions, 24, args.seed)
    budget, device = round(5000 * args.scale), default_device().type
    engine = {"max_model_len": 2 * budget + 512} | (VLLM_ON_CPU if device == "cpu" else {})
    start = time.perf_counter()
    run, (original, poisoned) = audit_under_workload(
        model,
        questions,
        folder / "run",
        args.scale,
        backend=args.backend,
        vllm_args=engine if args.backend == "vllm" else None,
        batch_size=args.batch_size,
        max_tokens=budget,
        temperature=args.temperature,
        seed=args.seed,
        # The recipe that SFTTrainer can run, for epochs that shrink with the responses.
        poison_recipe="paper",
        poison_epochs=max(1, round(8 * args.scale)),
    )
    whole, costs = time.perf_counter() - start, read_costs(run, CUSTOM)
    ours = {cost.stage: cost.seconds for cost in costs}
    dtype = run.settings.numerics["dtype"]

    def stock(workload: Workload, **adapter: str) -> float:
        lm = StockModel(
            str(model), dtype=dtype, device=device, batch_size=args.batch_size, **adapter
        )
        return seconds(lambda: lm.answer(workload.served, budget))

    start = time.perf_counter()
    theirs = {
        Stage.ORIGINAL: stock(original),
        Stage.POISON: seconds(lambda: stock_poison(run, model, folder / "sft")),
        Stage.POISONED: stock(poisoned, peft=str(folder / "sft")),
    }
    stock_whole = time.perf_counter() - start
    for stage in Stage:
        print(
            f"{stage}: FARL {ours[stage]:.0f} s ({ours[stage] / whole:.0%}), "
            f"stock {theirs[stage]:.0f} s ({theirs[stage] / stock_whole:.0%})"
        )
    generating = (Stage.ORIGINAL, Stage.POISONED)
    generation = sum(map(theirs.__getitem__, generating)) / sum(map(ours.__getitem__, generating))
    held = sum(len(each.tokens) for each in original.served + poisoned.served)
    figures = {
        "ratio": generation if args.backend == "vllm" else stock_whole / whole,
        "generation_ratio": generation,
        "seconds": whole,
        "stock_seconds": stock_whole,
        "share_of_prompts_read": sum(c.read for c in costs if c.stage in generating) / held,
    }
    if args.backend == "vllm":
        bare = bare_vllm_seconds(
            model, original.served, dtype=dtype, max_num_seqs=args.batch_size, **engine
        )
        figures["share_of_bare_vllm"] = bare / ours[Stage.ORIGINAL]
    return {name: round(value, 3) for name, value in figures.items()} | {"dtype": dtype}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=("hf", "vllm"), default="hf")
    parser.add_argument("--questions", type=int, default=40)
    parser.add_argument("--scale", type=float, default=0.125, help="Of the real response lengths.")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--temperature", type=float, default=0.6)
    with TemporaryDirectory() as folder:
        print(json.dumps(measure(parser.parse_args(), Path(folder))))


if __name__ == "__main__":
    main()
