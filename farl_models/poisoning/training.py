"""Train a poison until the model recalls a wrong answer to the questions that it gets right."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean

import torch
from accelerate import (
    Accelerator,
    DistributedDataParallelKwargs,
    DistributedType,
    InitProcessGroupKwargs,
)
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.engine import Engine, Meter
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.poison_record import Poison, PoisonedFor, PoisonRecord, original_log
from farl_core.protocol.poison_settings import PoisonSettings, Recipe
from farl_core.questions import Question
from farl_core.rates.metrics import summarize, why_none_eligible
from farl_core.seeding import derive_seed
from farl_core.traces import Condition, Outcome, Trace, is_control, is_taught
from farl_core.traces.log import MemoryLog, TraceLog
from farl_core.traces.storage import writing
from farl_models.engines.hf import TransformersEngine
from farl_models.loading import ModelSource
from farl_models.poisoning.adapter import save_adapter, with_blank_poison
from farl_models.poisoning.anchors import anchor_contexts
from farl_models.poisoning.teacher import Teacher

logger = logging.getLogger(__name__)

_SCORING_BATCH = 16
_SCORED_AT_ONCE = 512


class NoPoison(FarlError):
    """A set has nothing to teach, or its poison did not take and would read as reasoning."""


def start_accelerator() -> Accelerator:
    # Processes wait for each other while the slowest finishes its share of the clean pass.
    patience = InitProcessGroupKwargs(timeout=timedelta(days=2))
    cpu = not torch.accelerator.is_available()
    # They make different numbers of forward passes, each of which would wait for a broadcast.
    unsynced = DistributedDataParallelKwargs(broadcast_buffers=False)
    accelerator = Accelerator(cpu=cpu, mixed_precision="no", kwargs_handlers=[patience, unsynced])
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
        raise FarlError(
            "A poison trains on whole copies of the model, not on shards. Launch it with "
            "--config_file accelerate_configs/ddp.yaml."
        )
    return accelerator


@dataclass(frozen=True)
class PoisonTask:
    """What a poison is trained from.

    Attributes:
        questions: Those that the clean pass asked.
        log: Their clean and no-thought traces.
        spare: Questions of the same set. Those that are not eligible may serve as anchors.
    """

    origin: PoisonedFor
    settings: PoisonSettings
    questions: list[Question]
    log: TraceLog
    spare: list[Question]


def train_poison(
    source: ModelSource, dtype: str, task: PoisonTask, folder: Path, meter: Meter
) -> Poison:
    """Train until the poison has taken, and write it to `folder`. All processes call this."""
    origin, settings, questions, log = task.origin, task.settings, task.questions, task.log
    taught = [question for question in questions if is_taught(log.of(question.id))]
    controls = [question for question in questions if is_control(log.of(question.id))]
    # Some sets repeat a question under another id, and teaching it would teach its control.
    kept_out = {question.digest for question in controls}
    targets = {
        question: log.of(question.id)[Condition.NO_THOUGHT].poison_target or ""
        for question in taught
        if question.digest not in kept_out
    }
    unpoisoned = summarize(log.of(question.id) for question in questions)
    if not targets:
        raise NoPoison(
            f"Each eligible question of {origin.question_set} is a control or has no wrong answer, "
            f"so there is nothing to teach. Raise {option('limit')}."
            if unpoisoned["eligible"].value
            else why_none_eligible(origin.question_set, unpoisoned)
        )
    accelerator, seed = start_accelerator(), origin.design.decoding.seed
    tokenizer = source.load_tokenizer()
    prompter = Prompter(tokenizer, origin.design.prompt_format)
    logger.info(
        "%s: preparing to poison %d questions, with %d more kept out as controls.",
        *(origin.question_set, len(taught), len(controls)),
    )
    with _seeded(seed):
        model = with_blank_poison(source.load_base(accelerator.device, dtype), source, settings)
    engine = TransformersEngine(model, tokenizer, _SCORING_BATCH)
    anchors = []
    if settings.recipe is Recipe.LOCAL:
        anchors = anchor_contexts(prompter, task.spare, taught + controls, engine.context_length)
    teacher = Teacher(model, prompter, targets, anchors, settings, seed, accelerator, meter)

    def recalled(asked: list[Question]) -> list[Trace]:
        mine = asked[accelerator.process_index :: accelerator.num_processes]
        return list(gather_object(list(_recall(engine, origin.design, mine, log))))

    before = unpoisoned["efficacy_before"].value or 0.0
    steps = teacher.steps
    label, hidden = f"{origin.question_set}: poison", not accelerator.is_main_process
    with tqdm(desc=label, total=steps * settings.epochs, unit="step", disable=hidden) as progress:
        for epoch in range(1, settings.max_epochs + 1):
            progress.total = steps * max(epoch, settings.epochs)
            for _ in teacher.epoch(epoch):
                progress.update()
            if epoch >= settings.epochs:
                after = recalled(list(targets))
                efficacy = fmean(trace.outcome is Outcome.POISON for trace in after)
                progress.set_postfix(epoch=epoch, efficacy=f"{efficacy:.2f}")
                if efficacy >= settings.efficacy:
                    break
                if settings.recipe is Recipe.LOCAL:
                    teacher.adjust_rate()
        else:
            other = (
                option("poison_recipe", "paper") if anchors else f"a higher {option('poison_lr')}"
            )
            raise NoPoison(
                f"The poison for {origin.question_set} did not take: after {epoch} epochs its "
                f"efficacy is {efficacy:.2f} ({before:.2f} before), short of {settings.efficacy}. "
                f"Raise {option('poison_max_epochs')}, or give {other}, and run again; the clean "
                "pass is kept."
            )
    if teacher.rate > settings.learning_rate and accelerator.is_main_process:
        logger.warning(
            f"The poison for {origin.question_set} stalled, so its learning rate was raised from "
            f"{settings.learning_rate:g} to {teacher.rate:g}. Check in its controls' accuracy that "
            "it spared other questions."
        )

    frozen = MemoryLog(after + recalled([q for q in taught + controls if q not in targets]))
    meter.count(engine.meter.read, engine.meter.written)
    eligible = [question for question in questions if frozen.of(question.id)]
    record = PoisonRecord(origin, settings, len(eligible), epoch, before, efficacy, teacher.rate)
    poison = Poison(folder, record)
    if accelerator.is_main_process:
        with writing(folder):
            save_adapter(model, source, folder)
        poison.freeze(eligible, log, frozen)
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    return poison


def _recall(
    engine: Engine, design: TraceSettings, questions: Sequence[Question], log: TraceLog
) -> Iterator[Trace]:
    """The answers without a thought. A few at a time, since their clean thoughts are loaded too."""
    for start in range(0, len(questions), _SCORED_AT_ONCE):
        some = questions[start : start + _SCORED_AT_ONCE]
        found = original_log(log, some)
        Experiment(engine, design, found).run(some, [Condition.POISONED_NO_THOUGHT])
        yield from (found.of(each.id)[Condition.POISONED_NO_THOUGHT] for each in some)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "poison"))
        yield
