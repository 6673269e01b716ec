"""The driver of `farl audit` and `farl poison`: three stages that each carry on after a kill.

The original model answers first. Its engine then gives up its memory while the poisons train, and
starts once more for all the poisoned conditions.
"""

import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError, option
from farl_core.question_sets import QuestionSet, select_sets
from farl_core.runs.folder import SETTINGS_FILE, RunFolder
from farl_core.runs.poison import Poison
from farl_core.traces.storage import claim_folder
from farl_models.auditing.costs import describe_costs
from farl_models.auditing.model import open_model
from farl_models.auditing.options import AuditOptions, StudyOptions
from farl_models.auditing.poisons import poison_devices, train_poisons
from farl_models.auditing.setup import (
    begin_run,
    borrowed_targets,
    held_out_sets,
    questions_to_ask,
    refuse_idle_checks,
    stored_run,
)
from farl_models.auditing.stages import Stages
from farl_models.engines.options import Backend
from farl_models.engines.runner import Runner, server_for
from farl_models.engines.server import load_adapter

# The run that `farl poison` keeps inside its folder until the poison is whole.
_UNFINISHED = "unfinished"


def run_audit(
    options: AuditOptions, runner: Runner | None = None, data: Iterable[Any] | None = None
) -> tuple[RunFolder, list[str]]:
    """Run or carry on an audit. With the run come the reasons why any set is unfinished.

    A caller that has already opened the options' model passes its `runner`. `data` holds questions
    that are in memory.
    """
    sets = select_sets(replace(options.questions, limit=None), data)
    run, failures = _run_stages(options, sets, runner)
    print(describe_costs(run, sets), file=sys.stderr)  # Beneath the progress bars.
    return run, failures


def make_poison(options: StudyOptions) -> Poison:
    """An audit that asks only what the poison needs, and leaves only the poison."""
    sets, out = select_sets(replace(options.questions, limit=None)), options.out
    if len(sets) > 1:
        raise FarlError(
            "A poison is for one set. Run `farl poison` once for each, or `farl audit` for all."
        )
    if Poison.find(out):
        raise FarlError(f"{out} already holds a poison. Choose another {option('out')} folder.")
    with claim_folder(out, _UNFINISHED):
        audit = AuditOptions(**vars(options) | {"out": out / _UNFINISHED})
        _, failures = _run_stages(audit, sets, poison_at=out)
        if (poison := Poison.find(out)) is None:
            raise FarlError("\n".join(failures))
        shutil.rmtree(audit.out)
    return poison


def _run_stages(
    options: AuditOptions,
    sets: dict[str, QuestionSet],
    runner: Runner | None = None,
    poison_at: Path | None = None,
) -> tuple[RunFolder, list[str]]:
    """`sets` are whole, since a poison's anchors must not depend on the limit."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise FarlError(
            f"Run this without accelerate. {option('data_parallel_size')} and "
            f"{option('poison_processes')} spread the work over GPUs."
        )
    devices = poison_devices(options)
    stored = stored_run(options.out)
    runner = runner or open_model(options, stored.settings if stored else None)
    if options.poisons and not poison_at and runner.options.backend is Backend.SERVER:
        load_adapter(server_for(runner.options))
    if not poison_at and (training := runner.source.training_record()):
        sets = sets | held_out_sets(sets, training, options.questions.limit)
    asked = questions_to_ask(sets, options.questions.limit, stored)
    refuse_idle_checks(options, sets, asked)
    runner.size_context(asked, options.protocol)
    targets = borrowed_targets(options, asked)

    with claim_folder(options.out, SETTINGS_FILE):
        with closing(runner):
            run = begin_run(options, runner, sets, poison_at)
            stages = Stages(run, options, sets, targets)
            stages.measure_original(runner)
        if run.settings.poison:
            remaining = {label: sets[label].questions for label in stages.remaining()}
            stages.failures.update(train_poisons(run, runner.source, remaining, devices))
            with closing(replace(runner, poison_rank=run.settings.poison.rank)) as poisoned:
                stages.measure_poisoned(poisoned)
    return run, list(stages.failures.values())
