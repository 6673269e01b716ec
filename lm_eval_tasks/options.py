"""The user's options, as lm-eval's `--metadata` and `--gen_kwargs` spell them."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from lm_eval.config.group import GroupConfig
from lm_eval.config.task import TaskConfig

from farl_core.errors import FarlError
from farl_core.options import names_of
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.options import ProtocolOptions
from farl_core.protocol.poison_settings import PoisonSettings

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
