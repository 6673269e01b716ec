"""An audit: every condition on every set, in three stages that each carry on after a kill.

The original model answers first. Its engine then gives up its memory while the poisons train, and
starts once more for all the poisoned conditions.
"""

import sys
from contextlib import closing
from dataclasses import replace

from farl_core.errors import FarlError, option
from farl_core.options import part_of
from farl_core.question_sets import QuestionOptions, select_sets
from farl_core.runs.folder import SETTINGS_FILE, RunFolder
from farl_core.traces.storage import claim_folder
from farl_models.auditing.costs import describe_costs
from farl_models.auditing.model import open_model
from farl_models.auditing.options import AuditOptions
from farl_models.auditing.poisons import poison_devices, train_poisons
from farl_models.auditing.resuming import begun_run
from farl_models.auditing.setup import (
    begin_run,
    borrowed_targets,
    held_out_sets,
    limited,
    refuse_idle_checks,
)
from farl_models.auditing.stages import Stages
from farl_models.engines.options import Backend
from farl_models.engines.runner import Runner, check_server_takes_adapters
from farl_models.poisoning.anchors import MOST_ANCHORS
from farl_models.poisoning.training import start_accelerator


def run_audit(options: AuditOptions, runner: Runner | None = None) -> tuple[RunFolder, list[str]]:
    """Run or carry on an audit. With the run come the reasons why any set is unfinished.

    A caller that has already opened the options' model passes its `runner`.
    """
    whole = select_sets(replace(part_of(options, QuestionOptions), limit=None))
    if (accelerator := start_accelerator()).num_processes > 1:
        raise FarlError(f"Run an audit without accelerate, and use {option('data_parallel_size')}.")
    devices = poison_devices(options)
    begun = begun_run(options.out)
    dtype = begun.settings.numerics["dtype"] if begun else None
    runner = runner or open_model(options, accelerator, dtype)
    if runner.options.backend is Backend.SERVER:
        check_server_takes_adapters(runner.options)
    if training := runner.source.training_record():
        whole |= held_out_sets(limited(whole, options.limit), training)
    sets = limited(whole, options.limit)
    refuse_idle_checks(options, sets)
    runner.size_context((q for each in sets.values() for q in each.questions), options)
    targets = borrowed_targets(options, sets)
    sizes = {label: len(each.questions) for label, each in whole.items()}
    # Anchors come from the end of each set, which a limit is least likely to reach.
    spare = {label: each.questions[-MOST_ANCHORS:] for label, each in whole.items()}

    with claim_folder(options.out, SETTINGS_FILE):
        with closing(runner):
            run = begin_run(options, runner, sets)
            del sets, whole  # From here on, one set at a time is read from the folder.
            stages = Stages(run, options, targets)
            stages.measure_original(runner)
        spare = {label: spare[label] for label in stages.remaining()}
        failures = train_poisons(run, runner.source, spare, devices)
        with closing(runner.with_room_for(run.settings.poison.rank)) as poisoned:
            stages.measure_poisoned(poisoned)
        print(describe_costs(run, sizes), file=sys.stderr)  # Beneath the progress bars.
    return run, [*failures, *stages.failures.values()]
