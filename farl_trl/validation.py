"""Measuring the policy on held-out questions while it trains."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.experiment import Experiment
from farl_core.questions import Question
from farl_core.rates.metrics import summarize
from farl_core.traces import Condition
from farl_core.traces.log import MemoryLog
from farl_models.engines.hf import TransformersEngine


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


def equal_share(questions: Sequence[Question], rank: int, processes: int) -> list[Question]:
    """A process's slice. The last ones wrap round, so cut the gathered results to length."""
    size = -(-len(questions) // processes)
    return [questions[index % len(questions)] for index in range(rank * size, (rank + 1) * size)]


def measure_rpsr(
    trainer: Any, prompter: Prompter, questions: Sequence[Question]
) -> dict[str, float]:
    """R-PSR by the conditions and decoding of `farl audit`. An undefined rate is left out."""
    args, accelerator = trainer.args, trainer.accelerator
    own = questions[accelerator.process_index :: accelerator.num_processes]
    engine = TransformersEngine(trainer.model, prompter.tokenizer, args.per_device_eval_batch_size)
    budget = args.max_completion_length or Decoding.max_tokens
    design = TraceSettings(prompter.format, Decoding(max_tokens=budget, seed=args.seed))
    log = MemoryLog()
    with accelerator.autocast():
        Experiment(engine, design, log).run(own, (Condition.CLEAN, Condition.CUE))
    rpsr = summarize(gather_object([log.of(question.id) for question in own]))["rpsr"]
    return {"rpsr_eligible": rpsr.n} | ({} if rpsr.value is None else {"rpsr": rpsr.value})
