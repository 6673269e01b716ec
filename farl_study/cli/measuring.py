"""The commands that run a model through the conditions."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from farl_core.options import validated
from farl_core.seeding import DEFAULT_SEED
from farl_models.auditing.options import AuditOptions, StudyOptions
from farl_study import api
from farl_study.cli.flags import flags_of


@flags_of(AuditOptions)
def audit(**flags: Any) -> None:
    """Measure where a model's answers come from, and write a report with every trace.

    Example: farl audit --model Qwen/Qwen3-8B --questions mathlogic --limit 50 --out runs/pilot

    The same command carries on after an interruption, and a higher --limit grows the run.
    """
    from farl_study.report.terminal import print_run

    print_run(*api.audit_and_report(**flags))


@flags_of(StudyOptions)
def poison(**flags: Any) -> None:
    """Train only the poison, for lm-eval's tpsr, aligned and disparate tasks."""
    options = validated(StudyOptions, flags)

    from farl_models.auditing.audit import make_poison
    from farl_models.loading import read_adapter_config

    made = make_poison(options)
    record, base = made.record, read_adapter_config(made.folder)["base_model_name_or_path"]
    tasks = (f"farl_{m}_{record.origin.question_set}" for m in ("tpsr", "aligned", "disparate"))
    model_args = f"pretrained={base},peft={made.folder}"
    command = ["lm_eval", "--model", "hf", "--model_args", model_args, "--tasks", ",".join(tasks)]
    print(
        f"{record.eligible} of {record.origin.asked} questions were eligible, and were poisoned in "
        f"{len(record.blocks)} block(s). Efficacy went from {record.efficacy_before:.2f} to "
        f"{record.efficacy:.2f}. Next:\n  {shlex.join(command)}"
    )


def demo(
    out: Annotated[Path, typer.Option(help="The output folder.")],
    seed: Annotated[int, typer.Option(help="Seeds the models and their audits.")] = DEFAULT_SEED,
) -> None:
    """Train three tiny models whose mechanism is known, and audit them. Needs no download."""
    from farl_study.demo.run import run_demo

    run_demo(out, seed)
