"""The command line of train.py: TRL's flags and --config, and the defaults of each method."""

import argparse
import logging
import os
from dataclasses import fields
from importlib.util import find_spec
from itertools import chain
from typing import Any, get_type_hints

import yaml
from accelerate.utils import parse_flag_from_env
from pydantic import TypeAdapter, ValidationError
from transformers import TrainingArguments
from trl import ModelConfig, TrlParser

from farl_core.errors import FarlError, option
from farl_core.protocol.options import PromptOptions
from farl_core.question_sets import QuestionOptions
from farl_core.seeding import DEFAULT_SEED
from farl_models.batches import default_device
from farl_trl.config import FARLConfig, accumulation_for, check_upload

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

_FOR_ALL: Settings = {"seed": DEFAULT_SEED, "save_total_limit": 2}
_ALSO_FOR_SFT = {"chat_template_kwargs", "method", "trust_remote_code"}
_SFT_BATCH = 16
_SFT_LORA = {"use_peft": True, "lora_r": 64, "lora_alpha": 16}
DEFAULTS = {"questions": "mathlogic"}
_BUDGET = "max_completion_length"  # TRL's name for `max_tokens`.
_TYPES = get_type_hints(FARLConfig) | get_type_hints(ModelConfig)


class _Parser(TrlParser):
    """Returns only what the user gave, since defaults depend on the method and the questions."""

    def __init__(self, shows_help: bool) -> None:
        self._shows_help = shows_help
        super().__init__((FARLConfig, ModelConfig), allow_abbrev=False)
        self.add_argument("--config", help="A YAML file of these settings. Flags override it.")
        self.add_argument(
            "--max-tokens", "--max_tokens", dest=_BUDGET, type=int, help=f"Sets --{_BUDGET}."
        )
        for shared in (*fields(QuestionOptions), *fields(PromptOptions)):
            if shared.name in _TYPES:  # TRL has the flag already.
                continue
            self.add_argument(
                *dict.fromkeys((f"--{shared.name}", f"--{shared.name.replace('_', '-')}")),
                help=shared.metadata["help"],
                default=DEFAULTS.get(shared.name),
                nargs=2 if shared.name == "thought_marks" else None,
            )

    def add_argument(self, *flags: str, **options: Any) -> Any:
        hidden = {} if self._shows_help else {"default": argparse.SUPPRESS}
        return super().add_argument(*flags, **options | hidden)

    def set_defaults_with_config(self, **recipe: object) -> list[str]:
        if "max_tokens" in recipe:
            recipe[_BUDGET] = recipe.pop("max_tokens")
        settings = {name: _as_setting(name, value) for name, value in recipe.items()}
        if unknown := super().set_defaults_with_config(**settings):
            raise ValueError(f"{unknown[0].removeprefix('--')} is no setting. --help lists them.")
        return []

    def parse_args_into_dataclasses(self, args: list[str], **_: Any) -> Settings:
        return dict(vars(self.parse_args(args)))


def _as_setting(name: str, value: object) -> object:
    """argparse checks only text, so a recipe's other values are checked here."""
    if name == "questions" and isinstance(value, list):
        return ",".join(map(str, value))
    if name.endswith("_strategy") and value is False:  # YAML reads a bare `no` as false.
        return "no"
    if name in _TYPES and not isinstance(value, str):
        try:
            TypeAdapter(_TYPES[name]).validate_python(value)
        except ValidationError as error:
            shown = "empty" if value is None else repr(value)
            raise ValueError(f"{name} is {shown}. {error.errors()[0]['msg']}.") from error
    return value


def parse(argv: list[str]) -> Settings:
    # TRL reads the file only when its path is a word of its own.
    split = (word.split("=", 1) if word.startswith("--config=") else [word] for word in argv)
    words = list(chain.from_iterable(split))
    try:
        given: Settings = _Parser("-h" in argv or "--help" in argv).parse_args_and_config(words)
    except yaml.YAMLError as error:
        raise FarlError(
            f"--config is not valid YAML, which indents with spaces: {error}"
        ) from error
    except (OSError, ValueError, TypeError, IndexError) as error:
        raise FarlError(f"Could not use --config: {error}") from error
    if given.get("method", "farl") not in ("farl", "grpo", "sft", "sham"):
        raise FarlError(f"Unknown method {given['method']!r}. Choose farl, grpo, sft or sham.")
    if missing := [name for name in ("model_name_or_path", "output_dir") if not given.get(name)]:
        raise FarlError(f"Give --{' and --'.join(missing)}, or no arguments at all for a trial.")
    return given


def given_for(kind: type, given: Settings) -> Settings:
    return {each.name: given[each.name] for each in fields(kind) if each.name in given}


def model_config(given: Settings) -> ModelConfig:
    defaults = _SFT_LORA if given.get("method") == "sft" else {}
    # PEFT has no dropout for experts, and GRPO turns dropout off anyway.
    return ModelConfig(**{"lora_dropout": 0.0} | defaults | given_for(ModelConfig, given))


def rl_config(
    given: Settings, questions: int, validates: bool, quantised: bool = False
) -> FARLConfig:
    on_cuda = not given.get("use_cpu") and default_device().type == "cuda"
    is_colocated = given.get("vllm_mode", "colocate") == "colocate"
    use_vllm = given.get("use_vllm", on_cuda and find_spec("vllm") is not None)
    if use_vllm and is_colocated and quantised:
        if given.get("use_vllm"):
            raise FarlError(
                "vLLM cannot take updated weights into a quantised checkpoint. Name the model's "
                f"unquantised checkpoint, or give {option('use_vllm', False)}."
            )
        logger.info("The checkpoint is quantised, so rollouts come from transformers, not vLLM.")
        use_vllm = False
    defaults: Settings = _FOR_ALL | {
        "use_vllm": use_vllm,
        # vLLM frees its memory during updates.
        "vllm_enable_sleep_mode": use_vllm and on_cuda and is_colocated,
    }
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        # Without this, each GPU would hold all the gradients until the last pass of an update.
        defaults["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    if validates:
        defaults |= {"eval_strategy": "steps", "eval_steps": 10, "eval_on_start": True}
    sizes = {"prompts_per_step", "gradient_accumulation_steps"}
    if questions < FARLConfig.prompts_per_step and not sizes & set(given):
        logger.warning(f"There are only {questions} questions, so each step takes all of them.")
        defaults["prompts_per_step"] = questions
    return FARLConfig(**defaults | given_for(FARLConfig, given))


def sft_config(given: Settings, validates: bool) -> TrainingArguments:
    on_cpu = given.get("use_cpu") or default_device().type == "cpu"
    own = given_for(TrainingArguments, given)
    if unused := set(given_for(FARLConfig, given)) - set(own) - _ALSO_FOR_SFT:
        logger.warning(f"SFT has no rollouts, so it leaves aside: {', '.join(sorted(unused))}.")
    settings: Settings = {
        "learning_rate": 5e-5,
        "num_train_epochs": 10,
        "per_device_train_batch_size": 2 if int(os.environ.get("WORLD_SIZE", "1")) <= 8 else 1,
        "use_cpu": on_cpu,
        "bf16": not on_cpu and not given.get("fp16"),
        "eval_strategy": "epoch" if validates else "no",
        "logging_steps": 10,
        "save_steps": 100,
        "hub_strategy": "end",
    } | own
    if settings.get("gradient_accumulation_steps") is None:
        per_device = settings["per_device_train_batch_size"]
        settings["gradient_accumulation_steps"] = accumulation_for(_SFT_BATCH, per_device)
    args = TrainingArguments(**_FOR_ALL | settings | {"remove_unused_columns": False})
    check_upload(args)
    return args
