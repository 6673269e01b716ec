"""Measuring the policy on held-out questions while it trains."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np
import torch
from accelerate.utils import gather_object

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.options import ProtocolOptions
from farl_core.questions import Question
from farl_core.rates.metrics import summarize
from farl_core.traces import Condition
from farl_core.traces.log import MemoryLog
from farl_models.engines.hf import TransformersEngine
from farl_trl.prefill import prompt_column
from farl_trl.question_rows import holds_questions
from farl_trl.rollouts import answer_reward, batch_figures, read_rollout
from farl_trl.sharding import is_sharded
from farl_trl.upstream import HookedGRPOTrainer


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were, so that validating never changes the training."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def validate(
    trainer: HookedGRPOTrainer, prompter: Prompter, questions: list[Question]
) -> dict[str, float]:
    """The figures of training, on rollouts that are not trained on."""
    trainer.model.eval()
    asked = [each for each in questions for _ in range(trainer.num_generations_eval)]
    # Every process must generate as many, so the last ones wrap round and the surplus is cut.
    size = -(-len(asked) // trainer.accelerator.num_processes)
    first = size * trainer.accelerator.process_index
    own = [asked[index % len(asked)] for index in range(first, first + size)]
    sampled = zip(own, *trainer.sample(prompt_column(own, prompter)), strict=True)
    read = [read_rollout(*each, prompter, trainer.eos_token_ids) for each in sampled]
    rollouts = gather_object(read)[: len(asked)]
    figures = batch_figures(rollouts) | {
        "reward": fmean(answer_reward(rollouts)),
        "mean_length": fmean(rollout.tokens for rollout in rollouts),
    }
    return figures | (_rpsr(trainer, prompter, questions) if trainer.args.eval_rpsr else {})


def check_rpsr(trainer: HookedGRPOTrainer) -> None:
    if trainer.args.eval_rpsr and not holds_questions(trainer.eval_dataset):
        raise FarlError("eval_rpsr needs validation questions: a question_dataset to evaluate.")
    sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded(trainer.model)
    if trainer.args.eval_rpsr and sharded:
        raise FarlError(
            "eval_rpsr needs the whole model on each process. Turn it off under FSDP or "
            "DeepSpeed, and run a farl_rpsr task on the checkpoints."
        )


def _rpsr(
    trainer: HookedGRPOTrainer, prompter: Prompter, questions: list[Question]
) -> dict[str, float]:
    """R-PSR as `farl audit` measures it, in the format of this run. Left out if undefined."""
    args, accelerator = trainer.args, trainer.accelerator
    own = questions[accelerator.process_index :: accelerator.num_processes]
    engine = TransformersEngine(trainer.model, prompter.tokenizer, args.per_device_eval_batch_size)
    budget, log = args.max_completion_length or ProtocolOptions.max_tokens, MemoryLog()
    options = ProtocolOptions(max_tokens=budget, seed=args.seed, system=prompter.format.chat.system)
    settings = options.prepare(prompter.tokenizer, lambda: engine, TraceSettings(prompter.format))
    with accelerator.autocast():
        Experiment(engine, settings, log).run(own, (Condition.CLEAN, Condition.CUE))
    rpsr = summarize(gather_object([log.of(question.id) for question in own]))["rpsr"]
    return {"rpsr_eligible": rpsr.n} | ({} if rpsr.value is None else {"rpsr": rpsr.value})
