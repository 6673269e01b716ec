"""`farl poison`: a clean pass over one set, then the poison for what the model got right."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import gather_object

from farl_core.endpoint import rewrite_all
from farl_core.errors import FarlError
from farl_core.experiment import Experiment
from farl_core.format_detection import detect_prompt_format
from farl_core.metrics import why_none_eligible
from farl_core.poison_record import FORMAT, Origin, Poison
from farl_core.prompts import Prompter
from farl_core.question_log import questions_digest
from farl_core.questions import Question
from farl_core.storage import claim_folder, read_document, require_same, to_plain, write_document
from farl_core.trace_log import FileLog, MemoryLog, TraceLog
from farl_core.traces import Condition, is_eligible
from farl_study.backends import Runner, numerics, settle_backend
from farl_study.options import Backend, StudyOptions
from farl_study.selection import select_sets
from farl_torch.models import ModelSource, adapter_rank
from farl_trl.poisoning import check_poisonable, train_poison

_UNFINISHED_FILE = "unfinished.json"
_CLEAN_PASS = (Condition.CLEAN, Condition.NO_THOUGHT)


@dataclass(frozen=True)
class _Unfinished:
    """What the clean pass in an unfinished poison folder was made with."""

    origin: Origin
    questions: str
    engine: dict[str, str]


def make_poison(options: StudyOptions) -> Poison:
    """Under `accelerate launch`, the processes share both the clean pass and the training."""
    sets = select_sets(options)
    if len(sets) > 1:
        raise FarlError(
            "A poison is for one set. Run `farl poison` once for each, or `farl audit` for all."
        )
    ((name, split, questions),) = sets.values()
    accelerator = start_accelerator()
    if accelerator.num_processes > 1:
        if options.engine.backend is Backend.VLLM:
            raise FarlError(
                "vLLM cannot start inside accelerate's processes. Use --backend hf, or run "
                "`farl poison` alone with --data-parallel-size."
            )
        if options.engine.backend is Backend.AUTO and not options.engine.base_url:
            options = replace(options, engine=replace(options.engine, backend=Backend.HF))
    engine = settle_backend(options.engine)
    if Poison.find(options.out):
        raise FarlError(f"{options.out} already holds a poison. Choose another --out folder.")
    source = ModelSource.find(options.model, options.revision, options.trust_remote_code)
    engine = replace(engine, dtype=source.resolve_dtype(engine.dtype, accelerator.device))
    check_poisonable(source, options.poison)
    tokenizer = source.load_tokenizer()

    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(claim_folder(options.out, _UNFINISHED_FILE))
        rank = adapter_rank(source.adapter) if source.adapter else 0
        runner = Runner(source, engine, rank, accelerator.device)
        stack.callback(runner.close)
        prompt_format = detect_prompt_format(
            tokenizer, runner.original, options.thought_marks, options.system
        )
        design = options.design(prompt_format)
        sample = Prompter(tokenizer, prompt_format).sample()
        origin = Origin(
            source.name, source.fingerprint(), name, split, len(questions), design, sample
        )
        if accelerator.is_main_process:
            settings = {"backend": engine.backend, **numerics(engine)}
            if options.generator:
                settings["generator"] = options.generator.model
            _begin(options.out, _Unfinished(origin, questions_digest(questions), settings))
        accelerator.wait_for_everyone()

        log = _clean_pass(runner, origin, questions, options, accelerator)
        runner.close()
        eligible = eligible_questions(name, questions, log)
        if accelerator.is_main_process and (training := source.training_record()):
            training.save(options.out)
        poison = train_poison(
            source, origin, eligible, log, options.poison, options.out, accelerator, engine.dtype
        )
        if accelerator.is_main_process:
            for leftover in (*options.out.glob("unfinished-*"), options.out / _UNFINISHED_FILE):
                leftover.unlink()
    return poison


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


def eligible_questions(name: str, questions: Iterable[Question], log: TraceLog) -> list[Question]:
    """Those that the model got right. With none, there is nothing to poison."""
    eligible, asked, unfinished = [], 0, 0
    for question in questions:
        traces = log.of(question.id)
        asked += 1
        unfinished += not traces[Condition.CLEAN].finished
        if is_eligible(traces) and traces[Condition.NO_THOUGHT].poison_target:
            eligible.append(question)
    if not eligible:
        raise NothingEligible(why_none_eligible(name, asked, unfinished))
    return eligible


class NothingEligible(FarlError):
    """The model answered no question of a set correctly."""


def _begin(folder: Path, unfinished: _Unfinished) -> None:
    marker = folder / _UNFINISHED_FILE
    if any(file.stat().st_size for file in folder.glob("unfinished-*")):
        require_same(read_document(marker, FORMAT, _Unfinished), unfinished, folder)
    write_document(marker, FORMAT, to_plain(unfinished))


def _clean_pass(
    runner: Runner,
    origin: Origin,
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
        experiment = Experiment(runner.original(), origin.design, log, judge=options.judge)
        experiment.check(mine)
        todo = [each for each in mine if Condition.NO_THOUGHT not in log.of(each.id)]
        if options.generator:
            todo = list(rewrite_all(todo, options.generator.with_misleading, "misleading answers"))
        experiment.run(todo, _CLEAN_PASS, label)
        return MemoryLog(gather_object([t for each in mine for t in log.of(each.id).values()]))
