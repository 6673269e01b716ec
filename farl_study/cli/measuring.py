"""The commands that run a model through the conditions."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from farl_core.cues import Axis
from farl_core.seeding import DEFAULT_SEED
from farl_study.cli.flags import with_study_flags
from farl_study.options import AuditOptions, StudyOptions
from farl_study.run_folder import Check


@with_study_flags
def audit(
    options: StudyOptions,
    precision: Annotated[
        float | None,
        typer.Option(help="Take only the questions that intervals of this half-width need."),
    ] = None,
    targets_from: Annotated[
        Path | None, typer.Option(help="Poison towards the targets of this earlier run.")
    ] = None,
    check: Annotated[
        list[Check] | None, typer.Option(help="Check the poison in this way. Repeatable.")
    ] = None,
    sweep: Annotated[
        list[Axis] | None, typer.Option(help="Also vary the cue in this way. Repeatable.")
    ] = None,
    sweep_cue: Annotated[
        list[str] | None, typer.Option(help="Also try this wording of the cue. Repeatable.")
    ] = None,
) -> None:
    """Run every condition on a model, and write its traces, summary and report."""
    audit_options = AuditOptions(
        **vars(options),
        precision=precision,
        targets_from=targets_from,
        checks=tuple(dict.fromkeys(check or ())),
        sweep=options.cue.variants(sweep or (), sweep_cue or ()),
    )

    from farl_study.audit import audit as run_audit
    from farl_study.terminal import print_run

    print_run(run_audit(audit_options))


@with_study_flags
def poison(options: StudyOptions) -> None:
    """Train the adapter that the tpsr, aligned and disparate tasks of lm-eval need."""
    from farl_study.poison import make_poison
    from farl_torch.models import read_adapter_config

    made = make_poison(options)
    if os.environ.get("RANK", "0") != "0":
        return
    record, base = made.record, read_adapter_config(made.folder)["base_model_name_or_path"]
    tasks = (f"farl_{m}_{record.origin.question_set}" for m in ("tpsr", "aligned", "disparate"))
    model_args = f"pretrained={base},peft={made.folder}"
    command = ["lm_eval", "--model", "hf", "--model_args", model_args, "--tasks", ",".join(tasks)]
    command += ["--batch_size", "auto"]
    print(
        f"Poisoned {record.eligible} eligible questions of {record.origin.asked} in "
        f"{record.epochs} epochs. Efficacy went from {record.efficacy_before:.2f} to "
        f"{record.efficacy:.2f}. Next:\n  {shlex.join(command)}"
    )


def demo(
    out: Annotated[Path, typer.Option(help="The output folder.")],
    seed: Annotated[int, typer.Option(help="Seeds the models and their audits.")] = DEFAULT_SEED,
) -> None:
    """Train a tiny reasoner and a tiny retriever, and audit both. Needs no download."""
    from farl_study.demo.run import run_demo

    run_demo(out, seed)
