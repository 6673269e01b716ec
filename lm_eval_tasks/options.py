"""The user's options, as lm-eval's `--metadata` and `--gen_kwargs` spell them."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lm_eval.config.group import GroupConfig
from lm_eval.config.task import TaskConfig

from farl_core.errors import FarlError
from farl_core.options import names_of, validated
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.options import ProtocolOptions
from farl_core.protocol.poison_settings import PoisonOptions
from farl_core.question_sets import CUSTOM, QuestionOptions

BUDGET_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
# Meant for the stock tasks in the same call. A stop string would end a thought early.
_IGNORED_GEN_KWARGS = ("until", "stop", "skip_special_tokens")
# Settings of transformers and vLLM, at the values that change nothing.
_NEUTRAL_GEN_KWARGS = {
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("min_tokens", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "typical_p"), 1),
    **dict.fromkeys(("n", "num_beams", "num_return_sequences"), 1),
    "ignore_eos": False,
}
# lm-eval has flags of its own for these.
_OWN_FLAGS = {"system": "--system_instruction", "limit": "--limit"}
_KEYS = {"poison", "out", *names_of(QuestionOptions), *names_of(ProtocolOptions)}
_KEYS |= {*names_of(PoisonOptions)}
_KEYS -= {*names_of(Decoding), *_OWN_FLAGS}
_YAML_KEYS = {"class", "measure", "question_set", "task_alias", "generation_kwargs", "repeats"}
# lm-eval hands a group's own keys down to its tasks.
_YAML_KEYS |= {*names_of(GroupConfig)}


def task_config(given: Mapping[str, Any]) -> TaskConfig:
    """A task's YAML keys, each applied or refused. The metadata may hold an API key, so it is
    left out of what lm-eval saves.
    """
    task, repeats = given["task"], given.get("repeats", 1)
    if given.get("num_fewshot"):
        raise FarlError(f"{task} takes no examples. Give it `num_fewshot: 0`.")
    if unknown := given.keys() - _YAML_KEYS - {"num_fewshot"}:
        raise FarlError(
            f"{task} cannot apply {', '.join(sorted(unknown))} from its YAML. The FARL tasks take "
            "task_alias, generation_kwargs, repeats and metadata. Remove the other keys."
        )
    if type(repeats) is not int or repeats < 1:
        raise FarlError(f"The repeats of {task} must be a whole number from 1, not {repeats!r}.")
    return TaskConfig(
        task=task,
        task_alias=given.get("task_alias"),
        num_fewshot=0,
        generation_kwargs={"until": [], **(given.get("generation_kwargs") or {})},
        repeats=repeats,
        metadata={},
    )


def as_lm_eval(name: str, value: object) -> str:
    if name in _OWN_FLAGS:
        return _OWN_FLAGS[name]
    if name in names_of(Decoding):
        key = BUDGET_NAMES[0] if name == "max_tokens" else name
        return f"--gen_kwargs {key}={'N' if value is None else value}"
    if value is None:
        return f'"{name}" in --metadata'
    return f"--metadata '{json.dumps({name: value})}'"


@dataclass(frozen=True)
class Metadata:
    """All of a task's metadata. lm-eval mixes `--model_args` into it."""

    values: Mapping[str, Any]

    def __post_init__(self) -> None:
        for key in self.values.keys() - _KEYS:
            if key in ("temperature", "top_p", "top_k", "system"):
                raise FarlError(f"--metadata cannot set {key}. Use {as_lm_eval(key, None)}.")
            if key in ("check", "sweep", "sweep_cue", "precision", "targets_from"):
                raise FarlError(f"The FARL tasks have no option {key}. Use `farl audit`.")
            if close := difflib.get_close_matches(key.lower(), _KEYS, cutoff=0.8):
                raise FarlError(f"--metadata has no option {key!r}. Did you mean {close[0]!r}?")

    def options(self) -> dict[str, Any]:
        """What the user set of FARL's keys."""
        return {name: self.values[name] for name in _KEYS if self.values.get(name) is not None}

    def given(self, options: type) -> dict[str, Any]:
        """What the user set of these options."""
        return {name: each for name, each in self.options().items() if name in names_of(options)}

    def question_options(self, question_set: str) -> QuestionOptions:
        """Of a named set, or else of the user's file. The keys that describe a file are its own."""
        given = self.given(QuestionOptions)
        if question_set != CUSTOM:
            given = {"questions": question_set, "split": given.get("split")}
        return validated(QuestionOptions, given)


def decoding_from(gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = {
        name: value
        for name, value in gen_kwargs.items()
        if name not in _IGNORED_GEN_KWARGS and value not in (None, _NEUTRAL_GEN_KWARGS.get(name))
    }
    if budgets := [given.pop(name) for name in list(given) if name in BUDGET_NAMES]:
        given["max_tokens"] = budgets[-1]  # --gen_kwargs come after a YAML file's.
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
