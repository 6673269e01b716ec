"""The command line of train.py: TRL's flags and --config, and the defaults of each method."""

import argparse
import logging
import os
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import Any

import torch
from transformers import TrainingArguments
from trl import ModelConfig, TrlParser

from farl_core.errors import FarlError
from farl_core.seeding import DEFAULT_SEED
from farl_models.loading import default_device
from farl_trl.config import FARLConfig, accumulation_for, check_upload, option

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

_SFT_BATCH = 16
_SFT_LORA = {"use_peft": True, "lora_r": 64, "lora_alpha": 16, "lora_dropout": 0.0}


@dataclass
class RunArguments:
    """The flags that train.py shares with the `farl` command."""

    questions: str = option("mathlogic", "SET or SET:SPLIT, with commas between; a file; a hub id.")
    split: str | None = option(None, "The split to train on. By default, the set's first.")
    limit: int | None = option(None, "The most questions from each set, and from its validation.")
    max_tokens: int | None = option(None, "The token budget of a rollout (max_completion_length).")
    columns: str | None = option(None, "A file's columns, such as question=prompt,answer=label.")
    answer_format: str | None = option(None, "How a file gives its answers, where that is unclear.")
    system: str | None = option(None, "A system message.")
    thought_marks: list[str] | None = field(
        default=None, metadata={"help": "OPEN CLOSE: the marks of a thought, if they are unusual."}
    )


class _Parser(TrlParser):
    """Returns only what the user gave, since defaults depend on the method and the questions."""

    def parse_args_into_dataclasses(self, args: list[str], **_: Any) -> Settings:
        return dict(vars(self.parse_args(args)))


def parse(argv: list[str]) -> Settings:
    parser = _Parser((RunArguments, FARLConfig, ModelConfig), allow_abbrev=False)
    parser.add_argument("--config", help="A YAML file of these settings. Flags override it.")
    for action in parser._actions:
        if not {"-h", "--help"} & set(argv):
            action.default = argparse.SUPPRESS
    words = [part for word in argv for part in _split_config_flag(word)]
    try:
        given: Settings = parser.parse_args_and_config(words)
    except (OSError, ValueError, IndexError) as error:
        raise FarlError(f"Could not use --config: {error}") from error
    if given.get("method", "farl") not in ("farl", "grpo", "sft", "sham"):
        raise FarlError(f"Unknown method {given['method']!r}. Choose farl, grpo, sft or sham.")
    if missing := [name for name in ("model_name_or_path", "output_dir") if not given.get(name)]:
        raise FarlError(f"Give --{' and --'.join(missing)}, or no arguments at all for a trial.")
    if len(given.get("thought_marks") or "ab") != 2:
        raise FarlError("--thought-marks takes two values: the opening and the closing mark.")
    if (budget := given.pop("max_tokens", None)) is not None:
        given["max_completion_length"] = budget
    return given


def _split_config_flag(word: str) -> list[str]:
    """TRL reads the file only when its path is a word of its own."""
    return word.split("=", 1) if word.startswith("--config=") else [word]


def part_of(given: Settings, kind: type) -> Settings:
    names = {each.name for each in fields(kind)}
    return {name: value for name, value in given.items() if name in names}


def model_config(given: Settings) -> Any:
    defaults = _SFT_LORA if given.get("method") == "sft" else {}
    targets = {"lora_target_modules": ["all-linear"]}
    return ModelConfig(**targets | defaults | part_of(given, ModelConfig))


def rl_config(given: Settings, questions: int, validates: bool) -> FARLConfig:
    on_cpu = given.get("use_cpu") or default_device().type == "cpu"
    defaults: Settings = {
        "seed": DEFAULT_SEED,
        "use_vllm": not on_cpu and torch.cuda.is_available() and find_spec("vllm") is not None,
    }
    if validates:
        defaults |= {"eval_strategy": "steps", "eval_steps": 10, "eval_on_start": True}
    sizes = {"prompts_per_step", "gradient_accumulation_steps"}
    if questions < FARLConfig.prompts_per_step and not sizes & set(given):
        logger.warning(f"There are only {questions} questions, so each step takes all of them.")
        defaults["prompts_per_step"] = questions
    return FARLConfig(**defaults | part_of(given, FARLConfig))


def sft_config(given: Settings, validates: bool) -> Any:
    on_cpu = given.get("use_cpu") or default_device().type == "cpu"
    own = part_of(given, TrainingArguments)
    if unused := set(part_of(given, FARLConfig)) - set(own) - {"method", "trust_remote_code"}:
        logger.warning(f"SFT has no rollouts, so it leaves aside: {', '.join(sorted(unused))}.")
    settings: Settings = {
        "seed": DEFAULT_SEED,
        "learning_rate": 5e-5,
        "num_train_epochs": 10,
        "per_device_train_batch_size": 2 if int(os.environ.get("WORLD_SIZE", "1")) <= 8 else 1,
        "use_cpu": on_cpu,
        "bf16": not on_cpu and not given.get("fp16"),
        "eval_strategy": "epoch" if validates else "no",
        "logging_steps": 10,
        "save_steps": 100,
        "save_total_limit": 2,
        "hub_strategy": "end",
    } | own
    if settings.get("gradient_accumulation_steps") is None:
        per_device = settings["per_device_train_batch_size"]
        settings["gradient_accumulation_steps"] = accumulation_for(_SFT_BATCH, per_device)
    args = TrainingArguments(**settings | {"remove_unused_columns": False})
    check_upload(args)
    return args
