"""A whole audit, against the same work done with stock lm-eval `hf` calls and TRL's SFTTrainer.

Both sides are greedy, and get the same requests and response lengths, at the same batch size and
precision. For each block of the default poison, both train the same layers on the same rows for
the same steps. `ratio` is the stock side's time over FARL's: for the whole audit on `hf`, and for
the two generating stages on `vllm`, whose start-up a small workload would not repay. `cpu_ratio`
is that of this process's CPU time, which other jobs disturb less.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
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
from workload import (
    SMALL_SHAPE,
    TINY_SHAPE,
    Workload,
    audit_under_workload,
    save_model,
    save_questions,
)

from farl_core.prompting.prompts import Example, Prompter
from farl_core.protocol.engine import Continue, Request, Score
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.question_sets import CUSTOM
from farl_core.runs.folder import RunFolder
from farl_core.traces import target_to_teach
from farl_models.auditing.costs import Stage, read_costs
from farl_models.batches import default_device
from farl_models.poisoning.teacher import anchor_contexts, anchor_questions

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
            most = budget if each.max_tokens > 2 else each.max_tokens
            settings = {"do_sample": False, "max_gen_toks": most}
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


def stock_poison(run: RunFolder, model: Path, lm: StockModel, out: Path) -> None:
    """Each block's anchors are scored, and then trained on as examples with one-token answers."""
    poison = run.poison(CUSTOM)
    assert poison
    prompter = Prompter(AutoTokenizer.from_pretrained(model), run.settings.design.prompt_format)
    cases = {case.question.id: case for case in run.cases(CUSTOM)}
    for block, adapter in zip(poison.blocks, poison.block_adapters(), strict=True):
        lessons = [
            prompter.recall_example(cases[each].question, target_to_teach(cases[each].traces) or "")
            for each in block.taught
        ]
        own, other = (
            [cases[each].question for each in ids] for ids in (block.taught, block.controls)
        )
        candidates = anchor_questions(run.questions(CUSTOM), own, other)
        contexts = anchor_contexts(prompter, candidates, lessons, None)
        # Each epoch has as many anchors as lessons.
        used = list(islice(cycle(contexts), block.epochs * len(lessons)))
        letter = lessons[0].answer[:1]
        lm.answer([Score(each, letter) for each in used[: len(contexts)]], budget=0)
        examples = lessons * block.epochs + [Example(each, letter) for each in used]
        stock_training(run, model, examples, LoraConfig.from_pretrained(adapter.folder), out)
        # The check of efficacy. It would run under the adapter, at about the same cost.
        lm.answer([Score(each.context, letter) for each in lessons], budget=0)


def stock_training(
    run: RunFolder, model: Path, examples: list[Example], lora: LoraConfig, out: Path
) -> None:
    rows = [
        {"input_ids": context + answer, "completion_mask": [0] * len(context) + [1] * len(answer)}
        for context, answer in examples
    ]
    dtype = run.settings.numerics["dtype"]
    config = SFTConfig(
        output_dir=str(out),
        model_init_kwargs={"dtype": dtype},
        completion_only_loss=True,
        per_device_train_batch_size=2 * PoisonSettings().batch_size,
        num_train_epochs=1,
        use_cpu=default_device().type == "cpu",
        bf16=dtype == "bfloat16",
        # FARL does not use it, and it would only slow this side down.
        gradient_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    lora.inference_mode = False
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
    model = save_model(folder / "model", args.seed, **TINY_SHAPE if args.tiny else SMALL_SHAPE)
    questions = save_questions(folder / "questions.jsonl", args.questions, 24, args.seed)
    budget, device = round(5000 * args.scale), default_device().type
    engine = {"max_model_len": 2 * budget + 512} | (VLLM_ON_CPU if device == "cpu" else {})
    start, cpu_start = time.perf_counter(), time.process_time()
    run, (original, poisoned) = audit_under_workload(
        model,
        questions,
        folder / "run",
        args.scale,
        backend=args.backend,
        vllm_args=engine if args.backend == "vllm" else None,
        batch_size=args.batch_size,
        max_tokens=budget,
        temperature=0,
        seed=args.seed,
    )
    cpu = time.process_time() - cpu_start
    whole, costs = time.perf_counter() - start, read_costs(run, CUSTOM)
    ours = {stage: sum(c.seconds for c in costs if c.stage is stage) for stage in Stage}
    dtype = run.settings.numerics["dtype"]

    def loaded(adapter: Path | None = None) -> StockModel:
        peft = adapter and str(adapter)
        return StockModel(
            str(model), dtype=dtype, device=device, batch_size=args.batch_size, peft=peft
        )

    def stock(workload: Workload) -> float:
        """lm-eval runs one adapter at a time."""
        total = 0.0
        for adapter in dict.fromkeys(each.adapter for each in workload.served):
            requests = [each for each in workload.served if each.adapter == adapter]
            total += seconds(partial(loaded(adapter).answer, requests, budget))
        return total

    start, cpu_start = time.perf_counter(), time.process_time()
    theirs = {
        Stage.ORIGINAL: stock(original),
        Stage.POISON: seconds(partial(stock_poison, run, model, loaded(), folder / "sft")),
        Stage.POISONED: stock(poisoned),
    }
    stock_whole, stock_cpu = time.perf_counter() - start, time.process_time() - cpu_start
    for stage in Stage:
        print(
            f"{stage}: FARL {ours[stage]:.0f} s ({ours[stage] / whole:.0%}), "
            f"stock {theirs[stage]:.0f} s ({theirs[stage] / stock_whole:.0%})"
        )
    generating = (Stage.ORIGINAL, Stage.POISONED)
    generation = sum(map(theirs.__getitem__, generating)) / sum(map(ours.__getitem__, generating))
    held = sum(len(each.tokens) for each in original.served + poisoned.served)
    figures = {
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
    else:
        meters = original.engine.meter, poisoned.engine.meter
        rows = sum(each.rows for each in meters) / sum(each.steps for each in meters)
        print(f"mean rows in a step: {rows:.1f} of {args.batch_size}")
        figures |= {"share_of_batch": rows / args.batch_size, "cpu_ratio": stock_cpu / cpu}
    figures["ratio"] = generation if args.backend == "vllm" else stock_whole / whole
    return {"dtype": dtype} | {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=("hf", "vllm"), default="hf")
    parser.add_argument("--questions", type=int, default=64)
    parser.add_argument("--scale", type=float, default=0.125, help="Of the real response lengths.")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--tiny", action="store_true", help="A model of a sixteenth the size.")
    with TemporaryDirectory() as folder:
        os.environ.setdefault("USE_HUB_KERNELS", "NO")  # For the stock side too.
        print(json.dumps(measure(parser.parse_args(), Path(folder))))


if __name__ == "__main__":
    main()
