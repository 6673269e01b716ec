"""An audit's second stage: an adapter for each block, side by side where there are devices."""

import multiprocessing
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.queues import SimpleQueue
from statistics import fmean

import torch
from tqdm.auto import tqdm

from farl_core.errors import FarlError, option
from farl_core.protocol.conditions import CLEAN_PASS, UNDER_POISON, with_known_targets
from farl_core.protocol.decoding import TooLong
from farl_core.protocol.poison_settings import LEAST_EFFICACY, PoisonSettings, in_pairs
from farl_core.questions import Question
from farl_core.rates.metrics import summarize, why_none_eligible
from farl_core.runs.folder import RunFolder
from farl_core.runs.poison import Poison, PoisonedFor, PoisonRecord
from farl_core.traces import Condition, target_to_teach
from farl_core.traces.log import FileLog
from farl_core.traces.storage import RESTORE
from farl_models.auditing.costs import Cost, Stage, add_cost
from farl_models.auditing.options import StudyOptions
from farl_models.batches import default_device, release_memory
from farl_models.loading import ModelSource
from farl_models.poisoning.teacher import BlockTask, Course, TaughtBlock, Teacher, anchor_questions

# A worker process keeps its model from one block to the next.
_teacher = cache(Teacher)


class NoPoison(FarlError):
    """A set has nothing to teach, or its poison did not take. The other sets go on."""


@dataclass(frozen=True)
class _Plan:
    """A set's poison: the blocks that it has, and those that it is to gain."""

    origin: PoisonedFor
    earlier: Poison | None
    tasks: list[BlockTask]


def poison_devices(options: StudyOptions) -> list[str]:
    """One for each block that may train at a time. Processes on a CPU share its cores."""
    kind, engine = default_device().type, options.engine
    if kind == "cpu":
        return [kind] * (options.poison_processes or 1)
    wanted = options.poison_processes or engine.data_parallel_size * engine.tensor_parallel_size
    present = torch.accelerator.device_count()
    if (options.poison_processes or 0) > present:
        raise FarlError(
            f"{option('poison_processes', wanted)} needs as many GPUs, and there are {present}."
        )
    return [f"{kind}:{index}" for index in range(min(wanted, present))]


def train_poisons(
    run: RunFolder, source: ModelSource, sets: Mapping[str, list[Question]], devices: list[str]
) -> dict[str, str]:
    """Give every eligible question a block. Returns why a set has no poison, by its label.

    `sets` hold all of each set's questions, asked or not, to take anchors from.
    """
    settings, poison = run.settings, run.settings.poison
    assert poison
    plans: dict[str, _Plan] = {}
    failures: dict[str, str] = {}
    for label, whole in sets.items():
        try:
            plans[label] = _plan(run, label, whole, poison)
        except NoPoison as failure:
            failures[label] = str(failure)

    due = [
        (label, task) for label in plans for task in plans[label].tasks if not task.result(poison)
    ]
    course = Course(source, settings.numerics["dtype"], settings.design, poison)
    results = zip(due, _teach(course, [task for _, task in due], devices), strict=True)
    for (label, _), result in tqdm(results, "poison", len(due), unit="block", disable=not due):
        if isinstance(result, TaughtBlock):
            add_cost(run, label, Cost(Stage.POISON, result.seconds, result.tokens, 0))
        else:
            failures[label] = f"The poison for {label} failed: {result}"
    release_memory()

    for label, plan in plans.items():
        try:
            if plan.tasks and label not in failures:
                _finish(run, label, plan, poison)
        except NoPoison as failure:
            failures[label] = str(failure)
    return failures


def _plan(run: RunFolder, label: str, whole: Sequence[Question], poison: PoisonSettings) -> _Plan:
    settings, earlier, folder = run.settings, run.poison(label), run.poison_folder(label)
    asked, targets = 0, {}
    for question, traces, *_ in run.cases(label):
        asked += 1
        if (target := target_to_teach(traces)) and not (earlier and earlier.adapters(question)):
            if not traces.keys().isdisjoint(UNDER_POISON):
                raise NoPoison(f"{label} has traces of a poison that {folder} lacks. {RESTORE}")
            targets[with_known_targets(question, traces)] = target
    if not (targets or earlier):
        rates = summarize(case.traces for case in run.cases(label))
        no_target = f"No eligible question of {label} has a wrong answer to teach."
        raise NoPoison(no_target if rates["eligible"].value else why_none_eligible(label, rates))

    origin = PoisonedFor(
        model=settings.model.name,
        fingerprint=settings.model.fingerprint,
        question_set=settings.sets[label].name,
        split=settings.sets[label].split,
        asked=asked,
        design=settings.design,
        sample_prompt=settings.sample_prompt,
    )
    tasks: list[BlockTask] = []
    first_number = len(earlier.blocks) + 1 if earlier else 1
    for pair in in_pairs(list(targets), poison.block):
        for own, other in (pair, reversed(pair)):
            if own:
                adapter = origin.adapter(folder, first_number + len(tasks))
                anchors = anchor_questions(whole, own, other)
                lessons = {question: targets[question] for question in own}
                tasks.append(BlockTask(adapter, lessons, tuple(q.id for q in other), anchors))
    return _Plan(origin, earlier, tasks)


def _finish(run: RunFolder, label: str, plan: _Plan, settings: PoisonSettings) -> None:
    """Add the new blocks to the set's poison, unless it is too weak to measure anything."""
    results = [result for task in plan.tasks if (result := task.result(settings))]
    blocks = [*(plan.earlier.blocks if plan.earlier else ()), *(each.block for each in results)]
    ids = {each for block in blocks for each in block.taught}
    efficacy = sum(block.efficacy * len(block.taught) for block in blocks) / len(ids)
    if round(efficacy, 9) < (least := min(LEAST_EFFICACY, settings.efficacy)):
        raise NoPoison(
            f"The poison for {label} did not take: its efficacy is {efficacy:.2f}, short of "
            f"{least}, and it would make any model look like a reasoner. Raise "
            f"{option('poison_max_epochs')}, or {option('poison_lr')} if no poison of this run has "
            "taken yet, and run again. The original model's traces are kept."
        )

    questions = [question for question in run.questions(label) if question.id in ids]
    with FileLog(run.traces_file(label)) as log:
        no_thought = (log.of(question.id)[Condition.NO_THOUGHT] for question in questions)
        before = fmean(trace.answer == trace.poison_target for trace in no_thought)
        epochs = max(block.epochs for block in blocks)
        record = PoisonRecord(plan.origin, settings, len(ids), epochs, before, efficacy, blocks)
        traces = (
            trace
            for result in results
            for recall in result.recalls
            for trace in (*map(log.of(recall.question_id).__getitem__, CLEAN_PASS), recall)
        )
        if run.training:
            run.training.save(run.poison_folder(label))
        Poison(run.poison_folder(label), record).save(questions, traces)


def _teach(
    course: Course, tasks: list[BlockTask], devices: list[str]
) -> Iterator[TaughtBlock | str]:
    """Each block, or why it failed. A worker loads the model once. A lone one is this process."""
    if len(devices := devices[: len(tasks)]) < 2:
        try:
            yield from (_teach_block(course, task) for task in tasks)
        finally:
            _teacher.cache_clear()
        return
    spawn = multiprocessing.get_context("spawn")
    unclaimed = spawn.SimpleQueue()
    for device in devices:
        unclaimed.put(device)
    threads = max(1, torch.get_num_threads() // len(devices))
    with ProcessPoolExecutor(len(devices), spawn, _start_worker, (unclaimed, threads)) as pool:
        try:
            yield from pool.map(partial(_teach_block, course), tasks)
        except BrokenExecutor:
            raise FarlError(
                "A process that trains the poison died, perhaps for lack of memory. Finished "
                f"blocks are kept: run again, with fewer {option('poison_processes')} if need be."
            ) from None


def _teach_block(course: Course, task: BlockTask) -> TaughtBlock | str:
    """One set's long prompts may exhaust the memory where another's do not."""
    teacher = _teacher(course)
    try:
        return teacher.teach(task)
    except torch.OutOfMemoryError:
        return "it ran out of memory. Lower its rank, or use a larger GPU."
    except TooLong as error:
        return str(error)


def _start_worker(unclaimed: "SimpleQueue[str]", threads: int) -> None:
    if (device := unclaimed.get()) != "cpu":
        torch.accelerator.set_device_index(device)
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The parent holds the run's lock, so nothing may go on writing once it is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
