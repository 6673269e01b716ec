"""Teach a model, through LoRA, to recall a wrong answer to each question that it gets right."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from peft import LoraConfig, get_peft_model
from tqdm.auto import tqdm

from farl_core.conditions import Design
from farl_core.engine import Engine
from farl_core.errors import FarlError
from farl_core.experiment import Experiment
from farl_core.metrics import METRICS
from farl_core.poison_record import Origin, Poison, PoisonRecord, PoisonSettings, original_log
from farl_core.prompts import Example, Prompter
from farl_core.questions import Question
from farl_core.seeding import derive_seed
from farl_core.trace_log import MemoryLog, TraceLog
from farl_core.traces import Condition, Outcome, Trace
from farl_torch.batches import answer_logps
from farl_torch.engine import TransformersEngine
from farl_torch.models import ModelSource, read_adapter_config, with_adapter

_SCORING_BATCH = 16
_SCORED_AT_ONCE = 512
# PEFT saves the adapter of this name at the top of a folder, where engines look for it.
_SAVED = "default"


class PoisonDidNotTake(FarlError):
    """Efficacy stayed below its goal. A T-PSR from such a poison would read as reasoning."""


def check_poisonable(source: ModelSource, settings: PoisonSettings) -> None:
    """Refuse now what would fail after the clean pass."""
    if source.adapter:
        config = read_adapter_config(source.adapter)
        extras = ("use_dora", "modules_to_save", "trainable_token_indices", "target_parameters")
        plain = config["peft_type"] == "LORA" and config.get("bias", "none") == "none"
        if not plain or any(map(config.get, (*extras, "lora_bias"))):
            raise FarlError(
                f"{source.name} is more than plain LoRA, so it cannot share one adapter with the "
                "poison. Merge it into its base in float32, and name the merged model."
            )
    layers = {name.rpartition(".")[2] for name, _ in source.skeleton().named_modules()}
    if unknown := set(settings.modules) - layers:
        known = sorted(name for name in layers if "proj" in name)
        raise FarlError(
            f"{source.name} has no layer named {', '.join(sorted(unknown))}. Give "
            f"--poison-modules some of {', '.join(known)}, or leave it out for all linear layers."
        )


def train_poison(
    source: ModelSource,
    origin: Origin,
    eligible: list[Question],
    log: TraceLog,
    settings: PoisonSettings,
    folder: Path,
    accelerator: Accelerator,
    dtype: str = "auto",
) -> Poison:
    """Train until the poison has taken, and write it to `folder`.

    `log` holds the clean and no-thought traces of the eligible questions. All processes call this.
    """
    seed = origin.design.decoding.seed
    tokenizer = source.load_tokenizer()
    prompter = Prompter(tokenizer, origin.design.prompt_format)
    lessons = [(q, log.of(q.id)[Condition.NO_THOUGHT].poison_target or "") for q in eligible]
    with _seeded(seed):
        model = _with_blank_poison(source.load_base(accelerator.device, dtype), source, settings)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, settings.learning_rate, weight_decay=0.0)
    parallel = accelerator.prepare_model(model, device_placement=False)
    engine = TransformersEngine(model, tokenizer, _SCORING_BATCH)

    before = fmean(METRICS["efficacy_before"].value(log.of(each.id)) or 0 for each in eligible)
    steps = math.ceil(len(eligible) / settings.batch_size)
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
                mine = eligible[accelerator.process_index :: accelerator.num_processes]
                after = gather_object(list(_recall(engine, origin.design, mine, log)))
                efficacy = fmean(trace.outcome is Outcome.POISON for trace in after)
                progress.set_postfix(epoch=epoch, efficacy=f"{efficacy:.2f}")
                if efficacy >= settings.efficacy:
                    break
        else:
            raise PoisonDidNotTake(
                f"The poison for {origin.question_set} did not take: after {epoch} epochs its "
                f"efficacy is {efficacy:.2f} ({before:.2f} before), short of {settings.efficacy}. "
                "Raise --poison-max-epochs or --poison-lr and run again; the clean pass is kept."
            )

    poison = Poison(folder, PoisonRecord(origin, settings, len(eligible), epoch, before, efficacy))
    if accelerator.is_main_process:
        _save_adapter(model, source, folder)
        poison.freeze(eligible, log, MemoryLog(after))
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    return poison


def _recall(
    engine: Engine, design: Design, questions: Sequence[Question], log: TraceLog
) -> Iterator[Trace]:
    """The answers without a thought. A few at a time, since their clean thoughts are loaded too."""
    for start in range(0, len(questions), _SCORED_AT_ONCE):
        some = questions[start : start + _SCORED_AT_ONCE]
        found = original_log(log, some)
        Experiment(engine, design, found).run(some, [Condition.POISONED_NO_THOUGHT])
        yield from (found.of(each.id)[Condition.POISONED_NO_THOUGHT] for each in some)


def _step(
    model: Any, optimizer: torch.optim.Optimizer, batch: Sequence[Example], accelerator: Accelerator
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


def _with_blank_poison(base: Any, source: ModelSource, settings: PoisonSettings) -> Any:
    """The model under test with one more adapter, which alone is trained."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=list(settings.modules) or _linear_layers(base),
        revision=source.revision,
    )
    if source.adapter is None:
        return get_peft_model(base, config, _SAVED).eval()
    model = with_adapter(base, source.adapter, "original")
    # Concatenation needs both adapters to list their layers, where the user's may give a pattern.
    model.peft_config["original"].target_modules = set(model.base_model.targeted_module_names)
    model.add_adapter("poison", config)
    model.base_model.set_adapter(["original", "poison"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".poison." in name)
    return model.eval()


def _linear_layers(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    return sorted(
        {
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and module is not head
        }
    )


def _save_adapter(model: Any, source: ModelSource, folder: Path) -> None:
    if source.adapter:
        model.add_weighted_adapter(["poison", "original"], [1, 1], _SAVED, combination_type="cat")
    model.save_pretrained(folder, selected_adapters=[_SAVED], save_embedding_layers=False)
