"""What one task asks of the model, settled before any generation."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farl_core.cues import Cue
from farl_core.decoding import Decoding
from farl_core.endpoint import Endpoint
from farl_core.errors import FarlError
from farl_core.poison_record import Poison
from farl_core.question_sets import CUSTOM, load_questions, resolve_split
from farl_core.questions import Question
from farl_core.thoughts import Marks
from lm_eval_tasks.options import TaskOptions


@dataclass(frozen=True)
class Plan:
    """Tasks with equal plans share their traces, the clean pass above all."""

    question_set: str
    split: str
    questions: str
    decoding: Decoding
    cue: Cue
    marks: Marks | None
    system: str | None
    poison_folder: Path | None
    judge: Endpoint | None
    generator: Endpoint | None


def find_questions(
    task: str, question_set: str, options: TaskOptions
) -> tuple[str, list[Question]]:
    """The task's split and its questions."""
    source = options.questions if question_set == CUSTOM else question_set
    if source is None:
        raise FarlError(f"""{task} needs your file: add --metadata '{{"questions": "FILE"}}'.""")
    questions = load_questions(source, options.split, None, options.columns, options.answer_format)
    return resolve_split(source, options.split), questions


def find_poison(
    task: str, question_set: str, options: TaskOptions, metadata: Mapping[str, Any]
) -> Poison:
    """The poison that `--metadata` or the model's adapter names. It must be this set's."""
    named = options.poison or metadata.get("peft") or metadata.get("lora_local_path")
    poison = Poison.find(Path(named).expanduser()) if named else None
    if poison is None:
        cause = f"{named} holds no poison" if named else "none is loaded"
        raise FarlError(
            f"{task} needs a poisoned model, and {cause}. "
            + _how_to_poison(task, question_set, options, metadata)
        )
    origin = poison.record.origin
    fits = origin.question_set == question_set and options.split in (None, origin.split)
    if fits and question_set == CUSTOM and options.questions:
        given = {each.digest for each in find_questions(task, question_set, options)[1]}
        fits = all(question.digest in given for question in poison.questions())
    if not fits:
        raise FarlError(
            f"{named} poisons other questions ({origin.question_set}, split {origin.split}), and "
            f"{task} needs a poison of its own. "
            + _how_to_poison(task, question_set, options, metadata)
        )
    return poison


def _how_to_poison(
    task: str, question_set: str, options: TaskOptions, metadata: Mapping[str, Any]
) -> str:
    model = str(metadata.get("pretrained") or metadata.get("model") or "MODEL")
    folder = f"poison-{question_set}"
    split = ["--split", options.split] if options.split else []
    questions = options.questions or "FILE" if question_set == CUSTOM else question_set
    poison = ["farl", "poison", "--model", model, "--questions", questions, *split]
    evaluate = ["lm_eval", "--model", "hf", "--model_args", f"pretrained={model},peft={folder}"]
    return (
        f"Run:\n  {shlex.join([*poison, '--out', folder])}\n"
        f"  {shlex.join([*evaluate, '--tasks', task, '--batch_size', 'auto'])}\n"
        f"For vllm, put lora_local_path={folder},max_lora_rank=64 in place of peft. For a server, "
        f"""add --metadata '{{"poison": "{folder}"}}'."""
    )
