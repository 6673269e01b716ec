"""What one task asks of the model, settled before any generation."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farl_core.cues import Cue
from farl_core.decoding import Decoding
from farl_core.errors import FarlError
from farl_core.poison_record import Poison
from farl_core.question_sets import resolve_split
from farl_core.thoughts import Marks
from lm_eval_tasks.options import TaskOptions


@dataclass(frozen=True)
class Plan:
    """Tasks with equal plans share their traces, the clean pass above all."""

    question_set: str
    split: str
    decoding: Decoding
    cue: Cue
    marks: Marks | None
    system: str | None
    poison_folder: Path | None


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
    split = resolve_split(question_set, options.split) if options.split else origin.split
    if (origin.question_set, origin.split) != (question_set, split):
        raise FarlError(
            f"{named} poisons the {origin.split} split of {origin.question_set}, and {task} needs "
            "a poison of its own. " + _how_to_poison(task, question_set, options, metadata)
        )
    return poison


def _how_to_poison(
    task: str, question_set: str, options: TaskOptions, metadata: Mapping[str, Any]
) -> str:
    model = str(metadata.get("pretrained") or metadata.get("model") or "MODEL")
    folder = f"poison-{question_set}"
    split = ["--split", options.split] if options.split else []
    poison = ["farl", "poison", "--model", model, "--questions", question_set, *split]
    evaluate = ["lm_eval", "--model", "hf", "--model_args", f"pretrained={model},peft={folder}"]
    return (
        f"Run:\n  {shlex.join([*poison, '--out', folder])}\n"
        f"  {shlex.join([*evaluate, '--tasks', task])}\n"
        f"For vllm, put lora_local_path={folder},max_lora_rank=64 in place of peft. For a server, "
        f"""add --metadata '{{"poison": "{folder}"}}'."""
    )
