"""What a task is to run: its questions or its poison, and its options."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from farl_core.protocol.poison_record import Poison

from farl_core.errors import FarlError, option
from farl_core.protocol.options import ProtocolOptions
from farl_core.question_sets import CUSTOM, QuestionSet, select_sets
from farl_core.question_sets.files import TASK_PREFIX
from farl_core.questions import Question
from farl_core.traces.log import MemoryLog
from farl_core.traces.storage import to_plain
from farl_core.traces.training_record import Part
from farl_models.loading import find_training
from lm_eval_tasks.backends import live_model
from lm_eval_tasks.measures import Measure
from lm_eval_tasks.options import BUDGET_NAMES, Metadata
from lm_eval_tasks.upstream import Call


@dataclass(frozen=True)
class Inputs:
    """`poison` is the one that the task measures, and `loaded_poison` any that the model has."""

    metadata: Metadata
    split: str
    questions: dict[str, Question]
    docs: list[dict[str, Any]]
    poison: Poison | None
    loaded_poison: Poison | None


@dataclass(frozen=True, eq=False)
class Plan:
    """One task's work in this process. `questions` are this process's share."""

    task: str
    measure: Measure
    set_name: str
    inputs: Inputs
    options: ProtocolOptions
    limit: int | None
    repeats: int
    questions: list[Question]


class Measured(NamedTuple):
    """A plan's traces, in a log for each repeat, and what the results file is to say of them."""

    logs: list[MemoryLog]
    record: dict[str, Any]


def metadata_in(call: Call, given: dict[str, Any]) -> Metadata:
    """The task's metadata, beneath that of the call and what the live model says of itself."""
    names = live_model(call.lm).names() if call.lm else {}
    values = given | call.metadata | {key: name for key, name in names.items() if name}
    # lm-eval mixes --model_args into the metadata, and a backend has a seed and a budget too.
    for key in ("seed", *BUDGET_NAMES):
        if key in values and values[key] != call.model_args.get(key):
            cure = option("seed" if key == "seed" else "max_tokens", values[key])
            raise FarlError(f"--metadata cannot set {key}. Use {cure}.")
    # Only the call's manager knows the tasks under --include_path.
    _, is_task, name = str(values.get("questions")).partition(TASK_PREFIX)
    entry = call.manager.task_index.get(name) if is_task and call.manager else None
    if entry and entry.yaml_path:
        values["questions"] = f"{TASK_PREFIX}{entry.yaml_path}"
    return Metadata(values)


def find_inputs(task: str, question_set: str, poisoned: bool, metadata: Metadata) -> Inputs:
    poison = find_poison(task, question_set, metadata) if poisoned else None
    if poison:
        split, questions = poison.record.origin.split, poison.questions()
    else:
        found = find_questions(task, question_set, metadata)
        split, questions = found.split, found.questions
    folders = map(metadata.values.get, ("poison", "peft", "pretrained"))
    training = find_training(folders, metadata.values.get("revision"))
    docs = [
        to_plain(question) | {"part": str(training.part_of(question) if training else Part.ALL)}
        for question in questions
    ]
    by_id = {question.id: question for question in questions}
    return Inputs(metadata, split, by_id, docs, poison, loaded_poison(metadata))


def find_questions(task: str, question_set: str, metadata: Metadata) -> QuestionSet:
    if question_set == CUSTOM and not metadata.values.get("questions"):
        raise FarlError(f"{task} needs your file: add {option('questions', 'FILE')}.")
    sets = select_sets(metadata.question_options(question_set))
    if len(sets) > 1:
        raise FarlError(f"{task} takes one file or set as {option('questions')}.")
    return next(iter(sets.values()))


def loaded_poison(metadata: Metadata) -> Poison | None:
    """The poison that the model is said to carry, whichever set's it is."""
    named = filter(None, map(metadata.values.get, ("peft", "poison", "pretrained")))
    return next(filter(None, (Poison.find(Path(str(each)).expanduser()) for each in named)), None)


def find_poison(task: str, question_set: str, metadata: Metadata) -> Poison:
    """The poison that `--metadata` or the model's adapter names. It must be this set's."""
    given = metadata.values
    named = given.get("poison") or given.get("peft")
    poison = Poison.find(Path(str(named)).expanduser()) if named else None
    if poison is None:
        cause = f"{named} holds no poison" if named else "its arguments name no poison"
        raise FarlError(
            f"{task} needs a poisoned model, and {cause}. "
            + _how_to_poison(task, question_set, metadata)
        )
    origin = poison.record.origin
    fits = origin.question_set == question_set and given.get("split") in (None, origin.split)
    if fits and question_set == CUSTOM and given.get("questions"):
        digests = {each.digest for each in find_questions(task, question_set, metadata).questions}
        fits = all(question.digest in digests for question in poison.questions())
    if not fits:
        raise FarlError(
            f"{named} poisons other questions ({origin.question_set}, split {origin.split}), and "
            f"{task} needs a poison of its own. " + _how_to_poison(task, question_set, metadata)
        )
    return poison


def _how_to_poison(task: str, question_set: str, metadata: Metadata) -> str:
    given = metadata.values
    model = str(given.get("pretrained") or given.get("model") or "MODEL")
    folder = f"poison-{question_set}"
    split = ["--split", given["split"]] if given.get("split") else []
    questions = given.get("questions") or "FILE" if question_set == CUSTOM else question_set
    poison = ["farl", "poison", "--model", model, "--questions", questions, *split]
    evaluate = ["lm_eval", "--model", "hf", "--model_args", f"pretrained={model},peft={folder}"]
    return (
        f"Run:\n  {shlex.join([*poison, '--out', folder])}\n"
        f"  {shlex.join([*evaluate, '--tasks', task])}\n"
        f"For vllm, put lora_local_path={folder},max_lora_rank=64 in place of peft. For a server, "
        f"or an adapter that you loaded yourself, add {option('poison', folder)}."
    )
