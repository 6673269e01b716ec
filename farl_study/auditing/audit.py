"""An audit: every condition on every set, in three stages that each carry on after a kill.

The original model answers first. Its engine then gives up its memory while the poisons train, and
starts once more for all the poisoned conditions.
"""

from contextlib import closing

from farl_core.errors import FarlError, option
from farl_core.question_sets import select_sets
from farl_core.traces.storage import claim_folder
from farl_models.engines.options import Backend
from farl_models.engines.runner import check_server_takes_adapters
from farl_models.poisoning.training import start_accelerator
from farl_study.auditing.model import open_model
from farl_study.auditing.options import AuditOptions
from farl_study.auditing.setup import (
    begin_run,
    borrowed_targets,
    held_out_sets,
    refuse_idle_checks,
)
from farl_study.auditing.stages import Stages
from farl_study.results.run_folder import SETTINGS_FILE, RunFolder


def run_audit(options: AuditOptions) -> tuple[RunFolder, list[str]]:
    """Run or carry on an audit. With the run come the reasons why any set got no poison."""
    sets = select_sets(options)
    if (accelerator := start_accelerator()).num_processes > 1:
        raise FarlError(f"Run an audit without accelerate, and use {option('data_parallel_size')}.")
    runner = open_model(options, accelerator)
    if runner.options.backend is Backend.SERVER:
        check_server_takes_adapters(runner.options)
    if training := runner.source.training_record():
        sets |= held_out_sets(sets, training, options.limit)
    refuse_idle_checks(options, sets)
    targets = borrowed_targets(options, sets)

    with claim_folder(options.out, SETTINGS_FILE):
        with closing(runner):
            run = begin_run(options, runner, sets)
            del sets  # From here on, one set at a time is read from the folder.
            stages = Stages(run, options, targets)
            stages.measure_original(runner)
        failures = stages.train_poisons(runner)
        with closing(runner.with_room_for(run.settings.poison.rank)) as poisoned:
            stages.measure_poisoned(poisoned)
    return run, failures
