"""Train a poison until the model recalls a wrong answer to the questions that it gets right."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import starmap
from pathlib import Path
from statistics import fmean

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Example, Prompter
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.engine import Engine
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.poison_record import Poison, PoisonedFor, PoisonRecord, original_log
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.questions import Question
from farl_core.rates.metrics import summarize, why_none_eligible
from farl_core.seeding import derive_seed
from farl_core.traces import Condition, Outcome, Trace, is_control, is_taught
from farl_core.traces.log import MemoryLog, TraceLog
from farl_models.batches import answer_logps
from farl_models.engines.hf import TransformersEngine
from farl_models.loading import ModelSource
from farl_models.poisoning.adapter import save_adapter, with_blank_poison

_SCORING_BATCH = 16
_SCORED_AT_ONCE = 512


class NoPoison(FarlError):
    """A set has nothing to teach, or its poison did not take and would read as reasoning."""


def start_accelerator() -> Accelerator:
    # Processes wait for each other while the slowest finishes its share of the clean pass.
    patience = InitProcessGroupKwargs(timeout=timedelta(days=2))
    cpu = not torch.accelerator.is_available()
    accelerator = Accelerator(cpu=cpu, mixed_precision="no", kwargs_handlers=[patience])
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
        raise FarlError(
            "A poison trains on whole copies of the model, not on shards. Launch it with "
            "--config_file accelerate_configs/ddp.yaml."
        )
    return accelerator


def train_poison(
    source: ModelSource,
    dtype: str,
    origin: PoisonedFor,
    questions: list[Question],
    log: TraceLog,
    settings: PoisonSettings,
    folder: Path,
) -> Poison:
    """Train until the poison has taken, and write it to `folder`. All processes call this.

    `log` holds the questions' clean and no-thought traces.
    """
    taught = [question for question in questions if is_taught(log.of(question.id))]
    controls = [question for question in questions if is_control(log.of(question.id))]
    unpoisoned = summarize(log.of(question.id) for question in questions)
    if not taught:
        raise NoPoison(
            f"Each eligible question of {origin.question_set} is a control or has no wrong answer, "
            f"so there is nothing to teach. Raise {option('limit')}."
            if unpoisoned["eligible"].value
            else why_none_eligible(origin.question_set, unpoisoned)
        )
    accelerator, seed = start_accelerator(), origin.design.decoding.seed
    tokenizer = source.load_tokenizer()
    prompter = Prompter(tokenizer, origin.design.prompt_format)
    lessons = [(q, log.of(q.id)[Condition.NO_THOUGHT].poison_target or "") for q in taught]
    with _seeded(seed):
        model = with_blank_poison(source.load_base(accelerator.device, dtype), source, settings)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, settings.learning_rate, weight_decay=0.0)
    parallel = accelerator.prepare_model(model, device_placement=False)
    engine = TransformersEngine(model, tokenizer, _SCORING_BATCH)

    def recalled(asked: list[Question]) -> list[Trace]:
        mine = asked[accelerator.process_index :: accelerator.num_processes]
        return list(gather_object(list(_recall(engine, origin.design, mine, log))))

    before = unpoisoned["efficacy_before"].value or 0.0
    steps = math.ceil(len(taught) / settings.batch_size)
    label, hidden = f"{origin.question_set}: poison", not accelerator.is_main_process
    with tqdm(desc=label, total=steps * settings.epochs, unit="step", disable=hidden) as progress:
        for epoch in range(1, settings.max_epochs + 1):
            progress.total = steps * max(epoch, settings.epochs)
            order = random.Random(derive_seed(seed, "poison", epoch)).sample(lessons, len(lessons))
            for start in range(0, len(order), settings.batch_size):
                batch = starmap(prompter.recall_example, order[start : start + settings.batch_size])
                _step(parallel, optimizer, list(batch), accelerator)
                progress.update()
            if epoch >= settings.epochs:
                after = recalled(taught)
                efficacy = fmean(trace.outcome is Outcome.POISON for trace in after)
                progress.set_postfix(epoch=epoch, efficacy=f"{efficacy:.2f}")
                if efficacy >= settings.efficacy:
                    break
        else:
            raise NoPoison(
                f"The poison for {origin.question_set} did not take: after {epoch} epochs its "
                f"efficacy is {efficacy:.2f} ({before:.2f} before), short of {settings.efficacy}. "
                f"Raise {option('poison_max_epochs')} or {option('poison_lr')} and run again; the "
                "clean pass is kept."
            )

    frozen = MemoryLog(after + recalled(controls))
    eligible = [question for question in questions if frozen.of(question.id)]
    poison = Poison(folder, PoisonRecord(origin, settings, len(eligible), epoch, before, efficacy))
    if accelerator.is_main_process:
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


def _step(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Sequence[Example],
    accelerator: Accelerator,
) -> None:
    """One update on the mean loss of the batch's answer tokens, however many processes share it."""
    mine = batch[accelerator.process_index :: accelerator.num_processes]
    # A process with no example of its own must still take part in the gradient's reduction.
    weight = accelerator.num_processes / sum(len(each.answer) for each in batch) if mine else 0.0
    logps, mask = answer_logps(model, mine or batch[:1], accelerator.device)
    (-weight * logps[mask].sum()).backward()
    optimizer.step()
    optimizer.zero_grad()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "poison"))
        yield
