"""`farl poison`: a clean pass over one set, then the poison for what the model got right."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object

from farl_core.errors import FarlError, option
from farl_core.options import part_of
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import settings_from_format_1
from farl_core.protocol.endpoint import rewrite_all
from farl_core.protocol.engine import Meter
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.poison_record import FORMAT, Poison, PoisonedFor
from farl_core.protocol.poison_settings import Recipe, poison_from_format_1
from farl_core.question_sets import QuestionOptions, select_sets
from farl_core.questions import Question
from farl_core.traces import Condition
from farl_core.traces.log import FileLog, MemoryLog
from farl_core.traces.question_log import questions_digest
from farl_core.traces.storage import (
    claim_folder,
    read_document,
    require_same,
    to_plain,
    write_document,
)
from farl_models.auditing.model import open_model
from farl_models.auditing.options import StudyOptions
from farl_models.engines.runner import Runner
from farl_models.poisoning.anchors import MOST_ANCHORS
from farl_models.poisoning.training import PoisonTask, start_accelerator, train_poison

_UNFINISHED_FILE = "unfinished.json"
_CLEAN_PASS = (Condition.CLEAN, Condition.NO_THOUGHT)


@dataclass(frozen=True)
class _CleanPass:
    """What the clean pass in an unfinished poison folder was made with, and for which recipe."""

    origin: PoisonedFor
    questions: str
    engine: dict[str, str]
    recipe: Recipe


def make_poison(options: StudyOptions) -> Poison:
    """Under `accelerate launch`, the processes share both the clean pass and the training."""
    sets, out = select_sets(replace(part_of(options, QuestionOptions), limit=None)), options.out
    if len(sets) > 1:
        raise FarlError(
            "A poison is for one set. Run `farl poison` once for each, or `farl audit` for all."
        )
    ((name, split, whole, _),) = sets.values()
    questions = whole[: options.limit]
    if Poison.find(out):
        raise FarlError(f"{out} already holds a poison. Choose another {option('out')} folder.")
    accelerator = start_accelerator()
    begun = _begun(out)
    runner = open_model(options, accelerator, begun.engine["dtype"] if begun else None)
    runner.size_context(questions, options)
    source, tokenizer = runner.source, runner.source.load_tokenizer()

    with ExitStack() as claim:
        if accelerator.is_main_process:
            claim.enter_context(claim_folder(out, _UNFINISHED_FILE))
        settings = options.poison_settings(begun.recipe if begun else None)
        with closing(runner):
            design = options.prepare(
                tokenizer, runner.original, begun.origin.design if begun else None
            )
            sample = Prompter(tokenizer, design.prompt_format).sample()
            origin = PoisonedFor(
                source.name, source.fingerprint(), name, split, len(questions), design, sample
            )
            engine = {"backend": runner.options.backend, **runner.numerics()}
            engine |= {"generator": options.generator} if options.generator else {}
            given = _CleanPass(origin, questions_digest(questions), engine, settings.recipe)
            if begun:
                # No trace depends on the recipe, so it may change.
                require_same(begun, replace(given, recipe=begun.recipe), out)
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                write_document(out / _UNFINISHED_FILE, FORMAT, to_plain(given))
            accelerator.wait_for_everyone()
            log = _clean_pass(runner, origin, questions, options, accelerator)
        if accelerator.is_main_process and (training := source.training_record()):
            training.save(out)
        task = PoisonTask(origin, settings, questions, log, whole[-MOST_ANCHORS:])
        poison = train_poison(source, runner.options.dtype, task, out, Meter())
        if accelerator.is_main_process:
            for leftover in (*out.glob("unfinished-*"), out / _UNFINISHED_FILE):
                leftover.unlink()
    return poison


def _begun(folder: Path) -> _CleanPass | None:
    """The folder's clean pass, if it has any trace."""
    if not any(file.stat().st_size for file in folder.glob("unfinished-*")):
        return None
    return read_document(folder / _UNFINISHED_FILE, FORMAT, _CleanPass, {1: _from_format_1})


def _from_format_1(stored: dict[str, Any]) -> None:
    settings_from_format_1(stored["origin"]["design"])
    poison_from_format_1(stored)


def _clean_pass(
    runner: Runner,
    origin: PoisonedFor,
    questions: list[Question],
    options: StudyOptions,
    accelerator: Accelerator,
) -> MemoryLog:
    """Each process keeps its share's traces on disk, so that the command can carry on."""
    mine = questions[accelerator.process_index :: accelerator.num_processes]
    label = f"{origin.question_set}: clean pass" if accelerator.is_main_process else None
    folder = options.out
    folder.mkdir(parents=True, exist_ok=True)  # Another node may have a disk of its own.
    with FileLog(folder / f"unfinished-{accelerator.process_index}.jsonl", writable=True) as log:
        experiment = Experiment(
            runner.original(), origin.design, log, judge=options.judge_endpoint()
        )
        experiment.check(mine)
        todo = [each for each in mine if len(log.of(each.id)) < len(_CLEAN_PASS)]
        if generator := options.generator_endpoint():
            todo = list(rewrite_all(todo, generator.with_misleading, "misleading answers"))
        experiment.run(todo, _CLEAN_PASS, label)
        return MemoryLog(gather_object([t for each in mine for t in log.of(each.id).values()]))
