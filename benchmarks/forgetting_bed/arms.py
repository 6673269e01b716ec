"""The arms that are compared, and how each is trained on the product's own trainers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from farl_core.engine import Tokenizer
from farl_core.questions import Question
from farl_study.demo.lessons import PROMPT_FORMAT
from farl_trl import FARLConfig, FARLTrainer, question_dataset
from farl_trl.sft import AnswerTrainer

from .bases import Split

TUNING_SEEDS = (100,)
_RATES = (2e-4, 5e-4, 1e-3)
_FORGETTING_RATES = (3e-4, 1e-3, 3e-3)


@dataclass(frozen=True)
class Budget:
    """The same for every arm. SFT meets the same prompts, and has no rollouts."""

    steps: int = 40
    prompts_per_step: int = 12
    rollouts_per_prompt: int = 4
    max_tokens: int = 26


@dataclass(frozen=True)
class Arm:
    """One way to train a base model.

    Attributes:
        options: For `FARLConfig`. None leaves the base model as it is.
        tuned: The one option that tuning chose, from `candidates`.
        trains_on: The questions that it is trained and audited on.
        memorising_base: False for the base model before it memorised anything.
    """

    title: str
    options: dict[str, Any] | None
    tuned: str | None = None
    candidates: tuple[float, ...] = ()
    trains_on: Split = Split.MEMORISED
    memorising_base: bool = True

    def with_option(self, name: str, value: float) -> Self:
        return replace(self, options={**(self.options or {}), name: value})


def _tuned_rate(title: str, method: str, rate: float) -> Arm:
    return Arm(title, {"method": method, "learning_rate": rate}, "learning_rate", _RATES)


def _own_optimizer(title: str, forget_after: str, rate: float, **more: str) -> Arm:
    options = {
        "learning_rate": _RATES[1],
        "npo_optimizer": "own",
        "npo_learning_rate": rate,
        "forget_after": forget_after,
    }
    return Arm(title, options | more, "npo_learning_rate", _FORGETTING_RATES)


# Each rate is the one that `--tune` chose.
_GRPO_RATE = 5e-4
_GRPO = _tuned_rate("GRPO", "grpo", _GRPO_RATE)
_WRONG = _own_optimizer("Forget after a wrong thought", "wrong", 1e-3, forget_loss="unlikelihood")
_CEILING = _tuned_rate("Ceiling: GRPO, never memorised", "grpo", 1e-3)
ARMS = {
    "base": Arm("Before training", None),
    "grpo": _GRPO,
    "grpo-doubled": Arm("GRPO, doubled rate", {"method": "grpo", "learning_rate": 2 * _GRPO_RATE}),
    "sham": _tuned_rate("Sham step", "sham", 5e-4),
    "sft": _tuned_rate("SFT", "sft", 2e-4),
    "paper": _tuned_rate("FARL, as in the paper", "farl", 5e-4),
    "paper-own": _own_optimizer("FARL, own optimizer", "empty", 3e-4),
    "foreign": _own_optimizer("Forget after a foreign thought", "foreign", 3e-4),
    "wrong": _WRONG,
    "ceiling": replace(_CEILING, trains_on=Split.NEVER_SEEN),
    # What forgetting costs where there is nothing to forget. The two differ in that step alone.
    "clean-grpo": Arm(
        "Nothing memorised: GRPO",
        {"method": "grpo", "learning_rate": _RATES[1]},
        memorising_base=False,
    ),
    "clean-wrong": Arm("Nothing memorised: forget", _WRONG.options, memorising_base=False),
}
BASELINE, BEST, CEILING, CLEAN_BASELINE = "grpo", "wrong", "ceiling", "clean-grpo"


def train_arm(
    model: Any,
    tokenizer: Tokenizer,
    questions: Sequence[Question],
    options: dict[str, Any],
    budget: Budget,
    seed: int,
    folder: Path,
    watcher: TrainerCallback,
) -> None:
    """Train in place, and save the model in `folder`."""
    shared = {
        "output_dir": str(folder),
        "seed": seed,
        "max_steps": budget.steps,
        "lr_scheduler_type": "constant",
        "use_cpu": True,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_steps": 4,
        "disable_tqdm": True,
        "report_to": "none",
        "remove_unused_columns": False,
    }
    parts = {
        "model": model,
        "processing_class": tokenizer,
        "train_dataset": question_dataset(questions),
        "callbacks": [watcher],
    }
    trainer: AnswerTrainer | FARLTrainer
    if options.get("method") == "sft":
        supervised = TrainingArguments(
            learning_rate=options["learning_rate"],
            per_device_train_batch_size=budget.prompts_per_step,
            **shared,
        )
        trainer = AnswerTrainer(args=supervised, **parts)
    else:
        rollouts = budget.prompts_per_step * budget.rollouts_per_prompt
        config = FARLConfig(
            prompts_per_step=budget.prompts_per_step,
            num_generations=budget.rollouts_per_prompt,
            per_device_train_batch_size=rollouts,
            rollout_batch_size=rollouts,
            max_completion_length=budget.max_tokens,
            **shared | options,
        )
        trainer = FARLTrainer(args=config, prompt_format=PROMPT_FORMAT, **parts)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()
