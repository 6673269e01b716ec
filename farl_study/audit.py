"""`farl audit`: every condition on every set, in three stages that each carry on after a kill.

The original model answers first. Its engine then gives up its memory while the poisons train, and
starts once more for all the poisoned conditions.
"""

from contextlib import closing
from dataclasses import replace

from farl_core.errors import FarlError
from farl_core.storage import claim_folder
from farl_study.audit_setup import borrowed_targets, check_checks, open_run
from farl_study.audit_stages import Stages
from farl_study.backends import Runner, check_server_takes_adapters, settle_backend
from farl_study.options import AuditOptions, Backend
from farl_study.poison import start_accelerator
from farl_study.report import write_report
from farl_study.run_folder import SETTINGS_FILE, RunFolder
from farl_study.selection import held_out_sets, select_sets
from farl_torch.models import ModelSource, adapter_rank, default_device
from farl_trl.poisoning import check_poisonable


def audit(options: AuditOptions) -> RunFolder:
    """Run or carry on an audit, and write its summary and report."""
    sets = select_sets(options)
    options = replace(options, engine=settle_backend(options.engine))
    if start_accelerator().num_processes > 1:
        raise FarlError("Run `farl audit` without accelerate, and use --data-parallel-size.")
    if options.engine.backend is Backend.SERVER:
        check_server_takes_adapters(options.engine)
    source = ModelSource.find(options.model, options.revision, options.trust_remote_code)
    dtype = source.resolve_dtype(options.engine.dtype, default_device())
    options = replace(options, engine=replace(options.engine, dtype=dtype))
    check_poisonable(source, options.poison)
    if training := source.training_record():
        sets |= held_out_sets(sets, training, options.limit)
    check_checks(options, sets)
    for endpoint in filter(None, (options.judge, options.generator)):
        endpoint.check()
    targets = borrowed_targets(options, sets)
    own_rank = adapter_rank(source.adapter) if source.adapter else 0

    with claim_folder(options.out, SETTINGS_FILE):
        with closing(Runner(source, options.engine, own_rank)) as runner:
            run = open_run(options, source, sets, runner.original)
            del sets  # From here on, one set at a time is read from the folder.
            stages = Stages(run, options, targets)
            stages.measure_original(runner)
        failures = stages.train_poisons(source)
        with closing(Runner(source, options.engine, own_rank + options.poison.rank)) as runner:
            stages.measure_poisoned(runner)
        write_report(run)
    if failures:
        raise FarlError("\n".join([*failures, f"All other figures are in {run.path}."]))
    return run
