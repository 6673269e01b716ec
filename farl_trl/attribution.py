"""Watching where any training's answers come from."""

import logging
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from farl_core.errors import FarlError, option
from farl_core.options import as_keywords, validated
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.options import PromptOptions, ProtocolOptions
from farl_core.questions import Question
from farl_core.rates.metrics import METRICS, summarize
from farl_core.traces import Condition
from farl_core.traces.log import MemoryLog
from farl_models.engines.hf import TransformersEngine
from farl_trl.checkpoints import RecordingTrainer
from farl_trl.startup import tokenizer_of
from farl_trl.upstream import shards_model

logger = logging.getLogger(__name__)

_WATCHED = {name: METRICS[name] for name in ("rpsr", "needs_thought", "acc_no_cot")}
_CONDITIONS = {
    Condition.CLEAN,
    *(Condition(name) for metric in _WATCHED.values() for name in metric.conditions),
}


class AttributionCallback(TrainerCallback):
    """Before the first step and at each evaluation, logs what `farl audit` would find.

        trainer.add_callback(AttributionCallback(trainer, load_questions("mathlogic", limit=100)))

    The keys are `eval_rpsr`, `eval_needs_thought` and `eval_acc_no_cot`. The first two are over
    eligible questions, and absent when there are none. `eval_rpsr_eligible` counts those of R-PSR.

    Args:
        trainer: Any transformers `Trainer` of a causal language model, with a tokenizer.
        questions: The questions to ask. Several processes share them out.
        batch_size: How many requests run at once on each process.
        **options: The audit's options for decoding, the prompt and the cue, with its defaults:
            `max_tokens`, `seed`, `thought_marks`, `cue` and so on. The prompt's options
            default to the trainer's.
    """

    def __init__(
        self,
        trainer: Trainer,
        questions: Iterable[Question],
        batch_size: int | None = None,
        **options: object,
    ) -> None:
        if shards_model(trainer):
            raise FarlError(
                f"AttributionCallback and {option('eval_rpsr')} need the whole model on each "
                "process. Under FSDP or DeepSpeed, run `farl audit` on the checkpoints instead."
            )
        self._trainer, self._questions, self._batch_size = trainer, list(questions), batch_size
        if not self._questions or not all(isinstance(each, Question) for each in self._questions):
            raise FarlError("AttributionCallback needs questions, as load_questions() gives them.")
        if len({each.id for each in self._questions}) < len(set(self._questions)):
            raise FarlError("Two of the questions share an id. Load them from one file.")
        self._tokenizer = tokenizer_of(trainer)
        self._format = trainer.prompter.format if isinstance(trainer, RecordingTrainer) else None
        of_trainer = as_keywords(PromptOptions.of_format(self._format)) if self._format else {}
        if self._format and (marks := self._format.thought).has_block:
            of_trainer["thought_marks"] = marks.opening, marks.closing
        if variables := getattr(trainer.args, "chat_template_kwargs", None):
            of_trainer["chat_template_kwargs"] = variables
        self._options = validated(ProtocolOptions, of_trainer | options)
        if self._options.outside.endpoint:
            raise FarlError(
                f"AttributionCallback asks no outside model. Drop {option('endpoint')}."
            )
        self._last_step: int | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any
    ) -> None:
        self._last_step = None
        if state.global_step == 0 and not args.eval_on_start:
            self._log(state)
        if args.eval_strategy == "no":
            logger.warning(
                "AttributionCallback measures at each evaluation, and this training has none. "
                f"Set {option('eval_strategy', 'steps')}."
            )

    def on_evaluate(
        self, _: object, state: TrainerState, *__: Any, metrics: dict[str, float], **___: Any
    ) -> None:
        # With several evaluation sets, `Trainer` calls this after each.
        if isinstance(self._trainer.eval_dataset, dict) and self._last_step == state.global_step:
            return
        # For `metric_for_best_model`, and for the caller of `evaluate`.
        metrics.update(self._log(state))

    def _log(self, state: TrainerState) -> dict[str, float]:
        self._last_step = state.global_step
        figures = {f"eval_{name}": value for name, value in self.measure().items()}
        self._trainer.log(dict(figures))
        return figures

    def measure(self) -> dict[str, float]:
        """The figures now, without their prefix. Every process must call this."""
        trainer, accelerator, log = self._trainer, self._trainer.accelerator, MemoryLog()
        own = self._questions[accelerator.process_index :: accelerator.num_processes]
        model = accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        # Each module gets its own mode back, since users keep frozen parts in evaluation mode.
        modes = {module: module.training for module in model.modules()}
        with own_randomness(accelerator.device), accelerator.autocast():
            engine = TransformersEngine(model.eval(), self._tokenizer, self._batch_size)
            settings = self._options.prepare(self._tokenizer, lambda: engine, self._format)
            Experiment(engine, settings, log).run(own, _CONDITIONS)
        for module, training in modes.items():
            module.training = training
        rates = summarize(gather_object([log.of(question.id) for question in own]), _WATCHED)
        defined = {name: rate.value for name, rate in rates.items() if rate.value is not None}
        return defined | {"rpsr_eligible": rates["rpsr"].n}


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were, so that measuring never changes the training."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
