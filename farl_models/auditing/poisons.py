"""An audit's second stage: a poison for each set, side by side where there are devices for it."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from queue import SimpleQueue

import torch

from farl_core.errors import FarlError, Spelling, current_spelling, option, spelling_options
from farl_core.protocol.engine import Meter
from farl_core.protocol.poison_record import PoisonedFor
from farl_core.questions import Question
from farl_core.runs.folder import RunFolder
from farl_core.traces.log import FileLog
from farl_models.auditing.costs import Stage, costing
from farl_models.auditing.options import AuditOptions
from farl_models.devices import default_device, release_memory
from farl_models.loading import ModelSource
from farl_models.poisoning.training import NoPoison, PoisonTask, train_poison

logger = logging.getLogger(__name__)


def poison_devices(options: AuditOptions) -> list[str]:
    """One for each poison that may train at a time. Processes on a CPU share its cores."""
    kind = default_device().type
    if kind == "cpu":
        return [kind] * (options.poison_processes or 1)
    wanted = options.poison_processes or options.data_parallel_size * options.tensor_parallel_size
    present = torch.accelerator.device_count()
    if (options.poison_processes or 0) > present:
        raise FarlError(
            f"{option('poison_processes', wanted)} needs as many GPUs, and there are {present}."
        )
    return [f"{kind}:{index}" for index in range(min(wanted, present))]


def train_poisons(
    run: RunFolder, source: ModelSource, spare: Mapping[str, list[Question]], devices: list[str]
) -> list[str]:
    """For each set in `spare`. One's failure holds up no other. Returns the failures' messages."""
    sets = run.settings.sets
    # The largest first, so that none is left to run alone at the end.
    due = sorted(
        (each for each in spare if not run.poison(each)), key=lambda each: -sets[each].size
    )
    jobs = {label: (run, label, source, spare[label], current_spelling()) for label in due}
    if (workers := min(len(devices), len(jobs))) < 2:
        return list(filter(None, (_train(*job) for job in jobs.values())))
    free: SimpleQueue[str] = SimpleQueue()
    for device in devices[:workers]:
        free.put(device)
    spawn = multiprocessing.get_context("spawn")
    threads = max(1, torch.get_num_threads() // workers)

    def train_apart(label: str) -> str | None:
        """In a process of its own: in a shared pool, one that dies takes all the others along."""
        device = free.get()
        try:
            with ProcessPoolExecutor(1, spawn, _start_worker, (device, threads)) as process:
                return process.submit(_train, *jobs[label]).result()
        except BrokenExecutor:
            return f"The poison for {label} failed: its process died, perhaps for lack of memory."
        finally:
            free.put(device)

    with ThreadPoolExecutor(workers) as pool:
        return list(filter(None, pool.map(train_apart, jobs)))


def _start_worker(device: str, threads: int) -> None:
    os.environ["ACCELERATE_TORCH_DEVICE"] = device
    if device != "cpu":
        torch.accelerator.set_device_index(device)
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The parent holds the run's lock, so nothing may go on writing once it is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _train(
    run: RunFolder, label: str, source: ModelSource, spare: list[Question], spelling: Spelling
) -> str | None:
    settings, questions = run.settings, run.questions(label)
    origin = PoisonedFor(
        model=source.name,
        fingerprint=settings.model.fingerprint,
        question_set=settings.sets[label].name,
        split=settings.sets[label].split,
        asked=len(questions),
        design=settings.design,
        sample_prompt=settings.sample_prompt,
    )
    folder, meter = run.poison_folder(label), Meter()
    try:
        with (
            spelling_options(spelling),
            FileLog(run.traces_file(label)) as log,
            costing(run, label, Stage.POISON, meter),
        ):
            task = PoisonTask(origin, settings.poison, questions, log, spare)
            train_poison(source, settings.numerics["dtype"], task, folder, meter)
    except NoPoison as failure:
        return str(failure)
    except torch.OutOfMemoryError:
        with spelling_options(spelling):
            cure = f"Lower {option('poison_batch_size')} or {option('poison_rank')}"
        return f"The poison for {label} ran out of memory. {cure}, or use a larger GPU."
    except Exception as error:
        if not isinstance(error, FarlError):
            logger.exception("The poison for %s failed. The other sets go on.", label)
        return f"The poison for {label} failed: {error}"
    finally:
        release_memory()
    if run.training:
        run.training.save(folder)
    return None
