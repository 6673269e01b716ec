"""From lm-eval's `--metadata`, `--gen_kwargs` and YAML to what each task is to run."""

import difflib
import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.config.group import GroupConfig
from lm_eval.config.task import TaskConfig

from farl_core.errors import FarlError, option
from farl_core.options import as_keywords, names_of, validated
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.options import PromptOptions, ProtocolOptions
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.question_sets import CUSTOM, QuestionOptions, select_sets
from farl_core.question_sets.sources import TASK_PREFIX
from farl_core.questions import Question
from farl_core.runs.poison import Poison
from farl_core.seeding import derive_seed
from farl_core.traces.log import MemoryLog
from farl_core.traces.storage import to_plain
from farl_core.traces.training_record import Part
from farl_models.loading import find_training
from lm_eval_tasks.backends import live_model
from lm_eval_tasks.measures import Measure
from lm_eval_tasks.upstream import Call

# Where lm-eval has a flag of its own for an option.
_FLAGS = {"system": "--system_instruction", "limit": "--limit"}
_FLAGS |= {name: f"--gen_kwargs {name}" for name in names_of(Decoding)}
_FLAGS["max_tokens"] = "--gen_kwargs max_gen_toks"

FILE_KEYS = {"questions", "columns", "answer_format"}
POISON_KEYS = {"poison_processes", *names_of(PoisonSettings)}
_KEYS = {"out", "poison", "split", *FILE_KEYS, *POISON_KEYS, *names_of(ProtocolOptions)}
_KEYS -= _FLAGS.keys()
_COMMAND_ONLY = ("check", "sweep", "sweep_cue", "precision", "targets_from", "no_poison")

_BUDGET_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
# Meant for the stock tasks in the same call. A stop string would end a thought early.
_IGNORED_GEN_KWARGS = ("until", "stop", "skip_special_tokens")
# Settings of transformers and vLLM, at the values that change nothing.
_NEUTRAL_GEN_KWARGS = {"min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
_NEUTRAL_GEN_KWARGS |= {"repetition_penalty": 1, "n": 1, "num_beams": 1}

_YAML_KEYS = {"class", "measure", "question_set", "task_alias", "generation_kwargs", "repeats"}
_YAML_KEYS |= GroupConfig.__dataclass_fields__.keys()  # lm-eval hands a group's keys down.


def as_lm_eval(name: str, value: object) -> str:
    if flag := _FLAGS.get(name):
        return f"{flag}={'N' if value is None else value}" if " " in flag else flag
    if name == "poison" and value is False:
        return "a farl_acc or farl_rpsr task"
    if value is None:
        return f'"{name}" in --metadata'
    return f"--metadata '{json.dumps({name: value})}'"


def task_config(given: Mapping[str, Any]) -> TaskConfig:
    """A task's YAML keys. Its metadata may hold an API key, so lm-eval is not given it to save."""
    task, repeats = given["task"], given.get("repeats", 1)
    if unknown := {key for key, value in given.items() if value} - _YAML_KEYS:
        raise FarlError(
            f"{task} cannot apply {', '.join(sorted(unknown))} from its YAML. The FARL tasks take "
            "task_alias, generation_kwargs, repeats and metadata. Remove the others, or empty them."
        )
    if type(repeats) is not int or repeats < 1:
        raise FarlError(f"The repeats of {task} must be a whole number from 1, not {repeats!r}.")
    return TaskConfig(
        task=task,
        task_alias=given.get("task_alias"),
        num_fewshot=0,
        generation_kwargs={"until": [], **(given.get("generation_kwargs") or {})},
        repeats=repeats,
    )


def own_keys(metadata: Mapping[str, Any], model_args: Mapping[str, Any]) -> dict[str, Any]:
    """What the user set of FARL's keys. The rest are for stock tasks, or from `--model_args`."""
    for key in metadata.keys() - _KEYS - {"chat_template_args"}:
        if metadata[key] == model_args.get(key):
            continue
        if (name := "max_tokens" if key in _BUDGET_NAMES else key) in _FLAGS:
            raise FarlError(f"--metadata cannot set {key}. Use {as_lm_eval(name, metadata[key])}.")
        if key in _COMMAND_ONLY:
            raise FarlError(f"The FARL tasks have no option {key}. Use `farl audit`.")
        if close := difflib.get_close_matches(key.lower(), _KEYS, cutoff=0.8):
            raise FarlError(f"--metadata has no option {key!r}. Did you mean {close[0]!r}?")
    if isinstance(metadata.get("poison"), bool):
        raise FarlError('"poison" in --metadata names a folder. For no poison, run farl_rpsr.')
    return {key: metadata[key] for key in _KEYS if metadata.get(key) is not None}


def decoding_from(gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = {
        # The last name for the budget wins, so --gen_kwargs override a YAML file.
        "max_tokens" if name in _BUDGET_NAMES else name: value
        for name, value in gen_kwargs.items()
        if name not in _IGNORED_GEN_KWARGS and value not in (None, _NEUTRAL_GEN_KWARGS.get(name))
    }
    if given.get("top_k") == -1:  # vLLM's older spelling of "off".
        given["top_k"] = 0
    if not given.pop("do_sample", True):
        given["temperature"] = 0.0
    if unknown := given.keys() - names_of(Decoding):
        raise FarlError(
            f"The FARL tasks do not apply {', '.join(sorted(unknown))} from --gen_kwargs or "
            "generation_kwargs. They take temperature, top_p, top_k, do_sample, seed and "
            "max_gen_toks."
        )
    return given


class Plan:
    """One task's work, from its metadata. `ask` completes it.

    Attributes:
        given: FARL's keys in the metadata.
        adapter: The name of the adapter that lm-eval loaded, if it is known.
        poison: The poison that is loaded or named, even if it is for another set.
    """

    def __init__(
        self, task: str, measure: Measure, set_name: str, metadata: dict[str, Any], call: Call
    ) -> None:
        self.task, self.measure, self.set_name = task, measure, set_name
        loaded = live_model(call.lm).model_args if call.lm else {}
        metadata = call.model_args | metadata | call.metadata
        metadata |= {key: each for key, each in loaded.items() if each}
        self.given = own_keys(metadata, call.model_args)
        self._template_args = dict(metadata.get("chat_template_args") or {})
        self._template_args.pop("enable_thinking", None)  # FARL's tasks always think.
        # Only the call's manager knows the tasks under --include_path.
        _, is_task, name = str(self.given.get("questions")).partition(TASK_PREFIX)
        entry = call.manager.task_index.get(name) if is_task and call.manager else None
        if entry and entry.yaml_path:
            self.given["questions"] = f"{TASK_PREFIX}{entry.yaml_path}"

        self.adapter, self._model = metadata.get("peft"), metadata.get("pretrained")
        self.poison = poison_in(self.given.get("poison") or self.adapter)
        if poison_in(self._model):
            raise FarlError(f"{self._model} is a poison. Give it as peft=, on its own model.")
        if self.given.get("poison") and not self.poison:
            raise FarlError(f"{self.given['poison']} holds no poison. {self._how_to_poison()}")
        self.split, questions = self._poisoned() if measure.poisoned else self._selected()
        self.questions = {question.id: question for question in questions}
        # Plans with the same subject and options share their traces.
        self.subject = self.poison.folder if self.poison and measure.poisoned else (*questions,)
        models = self.poison and self.poison.folder, self.adapter, self._model
        training = find_training(models, metadata.get("revision"))
        self.docs = [
            to_plain(each) | {"part": str(training.part_of(each) if training else Part.ALL)}
            for each in questions
        ]

    def question_keywords(self) -> dict[str, Any]:
        """The keys that describe a file apply to a custom task alone."""
        keys = {"split", *(FILE_KEYS if self.set_name == CUSTOM else ())} & self.given.keys()
        return {"questions": self.set_name} | {key: self.given[key] for key in keys}

    def ask(self, ids: list[str], limit: int | None, flags: dict[str, Any], repeats: int) -> None:
        """Choose this process's questions (`asked`), and each repeat's settings (`options`)."""
        self.asked, self.limit = [self.questions[each] for each in ids], limit
        given = {key: each for key, each in self.given.items() if key in names_of(ProtocolOptions)}
        own = PromptOptions(chat_template_kwargs=given.get("chat_template_kwargs")).chat().kwargs
        if kwargs := self._template_args | own:
            given["chat_template_kwargs"] = kwargs
        if self.poison and self.measure.poisoned:  # What the user leaves out is the poison's.
            given = as_keywords(ProtocolOptions.of(self.poison.record.origin.design)) | given
        first = validated(ProtocolOptions, given | flags)
        seeds = (derive_seed(first.decoding.seed, "repeat", n) for n in range(1, repeats))
        later = (replace(first, decoding=replace(first.decoding, seed=each)) for each in seeds)
        self.options = [first, *later]

    def _selected(self) -> tuple[str, list[Question]]:
        if self.set_name == CUSTOM and not self.given.get("questions"):
            raise FarlError(f"{self.task} needs your file: add {option('questions', 'FILE')}.")
        found, *others = select_sets(validated(QuestionOptions, self.question_keywords())).values()
        if others:
            raise FarlError(f"{self.task} takes one file or set as {option('questions')}.")
        return found.split, found.questions

    def _poisoned(self) -> tuple[str, list[Question]]:
        if not (poison := self.poison):
            cause = f"{self.adapter} holds no poison" if self.adapter else "none is named"
            raise FarlError(f"{self.task} needs a poison, and {cause}. {self._how_to_poison()}")
        origin, questions = poison.record.origin, poison.questions()
        split = self.given.get("split", origin.split)
        fits = (origin.question_set, origin.split) == (self.set_name, split)
        if fits and self.set_name == CUSTOM and self.given.get("questions"):
            fits = {each.digest for each in questions} <= {q.digest for q in self._selected()[1]}
        if not fits:
            raise FarlError(
                f"{poison.folder} poisons other questions ({origin.question_set}, split "
                f"{origin.split}), and {self.task} needs a poison of its own. "
                + self._how_to_poison()
            )
        return origin.split, questions

    def _how_to_poison(self) -> str:
        command = ["farl", "poison", "--model", str(self._model or "MODEL")]
        for key, value in self.question_keywords().items():
            command += [f"--{key.replace('_', '-')}", "FILE" if value == CUSTOM else str(value)]
        return (
            f"Run `{shlex.join(command)} --out FOLDER`. Then load the same model, with the poison "
            f"not merged into it, and add {option('poison', 'FOLDER')}."
        )


def poison_in(folder: object) -> Poison | None:
    return Poison.find(Path(str(folder)).expanduser()) if folder else None


class Measured(NamedTuple):
    """The traces of one repeat of a plan, and the settings and the poison behind them."""

    log: MemoryLog
    design: TraceSettings
    poison: Poison | None
