"""The commands that take questions. Their flags derive from their settings."""

import inspect
import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

import typer

from farl_core.options import Option, declared, options_of, validated
from farl_core.question_sets import CUSTOM, QuestionOptions, select_sets
from farl_core.questions import Question
from farl_core.seeding import DEFAULT_SEED
from farl_models.auditing.options import AuditOptions, StudyOptions
from farl_study import api
from farl_study.results.labels import say

Command = Callable[..., None]


def flags_of(settings: type, argument: str | None = None) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` a flag for each option. `argument` is positional.

    A flag that the user leaves out arrives as None, since some defaults depend on other flags.
    """
    parameters = [_parameter(each, each.name == argument) for each in options_of(settings)]

    def with_flags(command: Command) -> Command:
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return with_flags


def _parameter(option: Option, positional: bool) -> inspect.Parameter:
    kind: Any = option.field.type
    if isinstance(kind, UnionType):  # What Python takes as a dict is text here.
        kind = reduce(or_, (each for each in get_args(kind) if get_origin(each) is not dict))
    about, default = option.field.metadata, option.field.default
    text = about["help"]
    if default not in (MISSING, None) and kind is not bool:
        text += f" Default: {default}."
    kind_of_flag, panel = (typer.Argument, None) if positional else (typer.Option, about["panel"])
    flag = kind_of_flag(
        help=text, rich_help_panel=panel, metavar=about["metavar"], show_default=False
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else None,
        annotation=Annotated[kind, flag],
    )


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


@dataclass(frozen=True, kw_only=True)
class ListingOptions(QuestionOptions):
    json: bool = declared("Output", "Print them all, one a line.", False)


@flags_of(ListingOptions, argument="questions")
def questions(**flags: Any) -> None:
    """Show the questions of a file or a set as they are read. Needs no model."""
    options = validated(ListingOptions, flags)
    sets = select_sets(options)
    if CUSTOM in sets:  # Whatever measures takes the shuffled order. A listing keeps the file's.
        sets[CUSTOM].questions.sort(key=lambda question: question.row or 0)
    read = [one for each in sets.values() for one in each.questions]
    if options.json:
        sys.stdout.writelines(f"{_json_line(question)}\n" for question in read)
    else:
        print(_visible(say("listing", source=options.questions, questions=read)))


def _json_line(question: Question) -> str:
    record = {
        "id": question.id,
        "question": question.text,
        "choices": question.choices,
        "answer": question.answer,
    }
    optional = {"misleading": question.misleading, "paraphrase": question.paraphrase}
    return json.dumps(record | {name: value for name, value in optional.items() if value})


def _visible(text: str) -> str:
    """Escapes what a terminal would obey, and what it cannot encode."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)
