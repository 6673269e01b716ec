"""`farl audit`: every condition on every set, in three stages that each carry on after a kill.

The original model answers first. Its engine then gives up its memory while the poisons train, and
starts once more for all the poisoned conditions.
"""

import logging
import math
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from farl_core.errors import FarlError
from farl_core.experiment import ORIGINAL_CONDITIONS, POISONED_CONDITIONS, Experiment, missing
from farl_core.poison_record import Origin
from farl_core.question_log import read_questions, write_questions
from farl_core.questions import Question
from farl_core.statistics import questions_for
from farl_core.storage import claim_folder
from farl_core.trace_log import FileLog, MemoryLog
from farl_core.traces import Condition, is_eligible
from farl_study.audit_setup import borrowed_targets, open_run
from farl_study.backends import Runner, check_server_takes_adapters, free_memory, settle_backend
from farl_study.options import AuditOptions, Backend
from farl_study.poison import NothingEligible, eligible_questions, find_training, start_accelerator
from farl_study.report import write_report
from farl_study.run_folder import SETTINGS_FILE, RunFolder
from farl_study.selection import held_out_sets, select_sets
from farl_torch.models import ModelSource, adapter_rank
from farl_trl.poisoning import PoisonDidNotTake, check_poisonable, train_poison

logger = logging.getLogger(__name__)


def audit(options: AuditOptions) -> RunFolder:
    """Run or carry on an audit, and write its summary and report."""
    sets = select_sets(options)
    options = replace(options, engine=settle_backend(options.engine))
    if start_accelerator().num_processes > 1:
        raise FarlError("Run `farl audit` without accelerate, and use --data-parallel-size.")
    if options.engine.backend is Backend.SERVER:
        check_server_takes_adapters(options.engine)
    source = ModelSource.find(options.model, options.revision, options.trust_remote_code)
    check_poisonable(source, options.poison)
    if training := find_training(source):
        sets |= held_out_sets(sets, training, options.limit)
    targets = borrowed_targets(options, sets)
    own_rank = adapter_rank(source.adapter) if source.adapter else 0

    with claim_folder(options.out, SETTINGS_FILE):
        with closing(Runner(source, options.engine, own_rank)) as runner:
            run = open_run(options, source, sets, runner.original)
            del sets
            _measure_original(run, runner, targets)
        failures = _train_poisons(run, source, options)
        with closing(Runner(source, options.engine, own_rank + options.poison.rank)) as runner:
            _measure_poisoned(run, runner)
        write_report(run)
    if failures:
        raise FarlError("\n".join([*failures, f"All other figures are in {run.path}."]))
    return run


def _measure_original(run: RunFolder, runner: Runner, targets: dict[str, str]) -> None:
    unfinished = [label for label in run.settings.sets if _is_due(run, label, ORIGINAL_CONDITIONS)]
    for label in unfinished:
        Experiment(runner.original(), run.settings.design, MemoryLog()).check(
            _questions(run, label)
        )
    for label in unfinished:
        questions = _questions(run, label)
        with _logs(run, label) as (log, drafts):
            engine, design = runner.original(), run.settings.design
            experiment = Experiment(engine, design, log, drafts=drafts, targets=targets)
            if run.settings.precision:
                questions = _enough(questions, run.settings.precision, experiment, log, label)
                write_questions(run.questions_file(label), questions)
            experiment.run(questions, ORIGINAL_CONDITIONS, f"{label}: original")


def _enough(
    questions: list[Question], precision: float, experiment: Experiment, log: FileLog, label: str
) -> list[Question]:
    """The fewest leading questions with enough eligible ones for the interval at any rate.

    The rates play no part, so stopping early cannot bias them.
    """
    needed, asked, eligible = questions_for(precision), 0, 0
    while asked < len(questions):
        # Somewhat fewer than the accuracy so far suggests, so that few are asked in vain.
        expected = math.floor(0.9 * (needed - eligible) * (asked + 1) / (eligible + 1))
        batch = questions[asked : asked + max(needed - eligible, min(expected, 4 * asked))]
        experiment.run(batch, ORIGINAL_CONDITIONS, f"{label}: {eligible} of {needed} eligible")
        for question in batch:
            asked += 1
            eligible += is_eligible(log.of(question.id))
            if eligible == needed:
                return questions[:asked]
    logger.warning(
        f"{label} has {eligible} eligible questions, and a precision of {precision} may need "
        f"{needed}. Its intervals can be wider."
    )
    return questions


def _train_poisons(run: RunFolder, source: ModelSource, options: AuditOptions) -> list[str]:
    """One set's failure does not hold up the others. Returns the failures' messages."""
    failures, settings = [], run.settings
    for label, info in settings.sets.items():
        if run.poison(label):
            continue
        questions = _questions(run, label)
        origin = Origin(
            model=source.name,
            fingerprint=settings.model.fingerprint,
            question_set=info.name,
            split=info.split,
            asked=len(questions),
            design=settings.design,
            sample_prompt=settings.sample_prompt,
        )
        try:
            with FileLog(run.traces_file(label)) as log:
                eligible = eligible_questions(label, questions, log)
                folder, dtype = run.poison_folder(label), options.engine.dtype
                train_poison(
                    source,
                    origin,
                    eligible,
                    log,
                    settings.poison,
                    folder,
                    start_accelerator(),
                    dtype,
                )
        except (NothingEligible, PoisonDidNotTake) as failure:
            failures.append(str(failure))
        free_memory()
    return failures


def _measure_poisoned(run: RunFolder, runner: Runner) -> None:
    for label in run.settings.sets:
        if (poison := run.poison(label)) and _is_due(run, label, POISONED_CONDITIONS):
            engine, questions = runner.under(poison.folder), poison.questions()
            poison.check_carried_by(engine)
            with _logs(run, label) as (log, drafts):
                experiment = Experiment(engine, run.settings.design, log, drafts=drafts)
                experiment.run(questions, POISONED_CONDITIONS, f"{label}: poisoned")


def _questions(run: RunFolder, label: str) -> list[Question]:
    return list(read_questions(run.questions_file(label)))


def _is_due(run: RunFolder, label: str, conditions: Collection[Condition]) -> bool:
    return not run.traces_file(label).exists() or any(
        any(missing(case.question, case.traces, conditions, run.settings.design))
        for case in run.cases(label)
    )


@contextmanager
def _logs(run: RunFolder, label: str) -> Iterator[tuple[FileLog, FileLog]]:
    """A set's traces, and its responses that wait to be read through the stem."""
    drafts = run.set_folder(label) / "drafts.jsonl"
    with (
        FileLog(run.traces_file(label), writable=True) as log,
        FileLog(drafts, writable=True) as draft_log,
    ):
        yield log, draft_log
    drafts.unlink()
