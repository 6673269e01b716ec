"""The arms that are compared, and how each is trained on the product's own trainers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    TrainerCallback,
    TrainingArguments,
)

from farl_core.protocol.options import PromptOptions
from farl_core.questions import Question
from farl_study.demo.curricula import PROMPT_FORMAT
from farl_trl import FARLConfig, FARLTrainer, question_dataset
from farl_trl.trainer import AnswerTrainer

from .bases import Split
from .rivals import ShufflingTrainer

# The rates were chosen on the first two, and the base models were designed on the others.
TUNING_SEEDS = (100, 101, 1, 2)
# Every arm's candidates.
RATES = (2e-4, 5e-4, 1e-3)

Options = dict[str, Any]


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
        options: Of `FARLConfig`.
        rate: The learning rate that tuning chose.
        trainer: With none, the base model stays as it is.
        trains_on: The questions that it is trained on.
        fallback: Another rate. On each base model, the more accurate of the two counts. One rate
            may wreck a model, and a low baseline or ceiling would flatter every other arm.
    """

    title: str
    options: Options
    rate: float
    trainer: type[FARLTrainer | AnswerTrainer] | None = FARLTrainer
    trains_on: Split = Split.MEMORISED
    fallback: float | None = None


_GRPO: Options = {"method": "grpo"}
ARMS = {
    "base": Arm("Before training", {}, 0, None),
    "grpo": Arm("GRPO", _GRPO, 1e-3, fallback=5e-4),
    "sham": Arm("Sham step", {"method": "sham"}, 5e-4),
    "sft": Arm("SFT", {}, 2e-4, AnswerTrainer),
    "paper": Arm("FARL, as in the paper", {}, 5e-4),
    "conclusion": Arm("GRPO, conclusion rewarded", _GRPO | {"reward": "conclusion"}, 5e-4),
    "shuffle": Arm("GRPO, choices reshuffled", _GRPO, 1e-3, ShufflingTrainer),
    "ceiling": Arm("Ceiling", _GRPO, 5e-4, trains_on=Split.NEVER_SEEN, fallback=1e-3),
}
BASELINE, BEST, CEILING = "grpo", "conclusion", "ceiling"
# Run where nothing was memorised as well, to show what they cost there.
COSTED = ("base", BASELINE, "paper", "shuffle", BEST)


def train_arm(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    questions: Sequence[Question],
    arm: Arm,
    budget: Budget,
    seed: int,
    folder: Path,
    watcher: TrainerCallback,
) -> None:
    """Train in place."""
    shared: Options = {
        "output_dir": str(folder),
        "seed": seed,
        "learning_rate": arm.rate,
        "max_steps": budget.steps,
        "lr_scheduler_type": "constant",
        "use_cpu": True,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "logging_steps": 4,
        "disable_tqdm": True,
        "report_to": "none",
        "remove_unused_columns": False,
    }
    parts: Options = {
        "model": model,
        "processing_class": tokenizer,
        "train_dataset": question_dataset(questions),
        "callbacks": [watcher],
    }
    assert arm.trainer
    if arm.trainer is AnswerTrainer:
        size = budget.prompts_per_step
        parts["prompting"] = PromptOptions()
        parts["args"] = TrainingArguments(per_device_train_batch_size=size, **shared)
    else:
        rollouts = budget.prompts_per_step * budget.rollouts_per_prompt
        parts["prompt_format"] = PROMPT_FORMAT
        parts["args"] = FARLConfig(
            prompts_per_step=budget.prompts_per_step,
            num_generations=budget.rollouts_per_prompt,
            per_device_train_batch_size=rollouts,
            rollout_batch_size=rollouts,
            max_completion_length=budget.max_tokens,
            **shared | arm.options,
        )
    trainer = arm.trainer(**parts)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
