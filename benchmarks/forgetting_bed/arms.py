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

from farl_core.questions import Question
from farl_study.demo.lessons import PROMPT_FORMAT
from farl_trl import FARLConfig, FARLTrainer, question_dataset
from farl_trl.sft import AnswerTrainer

from .bases import Split

# The rates were chosen on the first two, and the best arm was designed on the others.
TUNING_SEEDS = (100, 101, 1, 2, 3, 4, 5)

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
        fixed: Options of `FARLConfig`. With no options at all, the base model stays as it is.
        candidates: Further options, among which tuning chooses.
        chosen: The index of the candidate that it chose.
        trains_on: The questions that it is trained and audited on.
        memorising_base: False for a base model that trained as long, and memorised nothing.
        fallback: Another candidate. On each base model, the more accurate of the two counts.
    """

    title: str
    fixed: Options
    candidates: Sequence[Options] = ({},)
    chosen: int = 0
    trains_on: Split = Split.MEMORISED
    memorising_base: bool = True
    fallback: int | None = None

    @property
    def options(self) -> Options:
        return self.fixed | self.candidates[self.chosen]


def _each(option: str, *values: float, **more: str) -> list[Options]:
    return [{option: value, **more} for value in values]


_RATES = _each("learning_rate", 2e-4, 5e-4, 1e-3, 2e-3)
_OWN_RATES = _each("npo_learning_rate", 1e-4, 3e-4, 1e-3, 3e-3, npo_optimizer="own")
_WEIGHTS = _each("npo_beta", 0.01, 0.03, 0.1, 0.3)
_GRPO = Arm("GRPO", {"method": "grpo"}, _RATES, 1)
_RATE = _GRPO.options["learning_rate"]
_OVERWRITE = Arm(
    "Overwrite after its own thought", {"learning_rate": _RATE, "forget_after": "own"}, _WEIGHTS, 2
)
ARMS = {
    "base": Arm("Before training", {}),
    "grpo": _GRPO,
    "grpo-doubled": Arm("GRPO, doubled rate", {"method": "grpo", "learning_rate": 2 * _RATE}),
    "sham": Arm("Sham step", {"method": "sham"}, _RATES, 1),
    "sft": Arm("SFT", {"method": "sft"}, _RATES, 0),
    "paper": Arm("FARL, as in the paper", {"method": "farl"}, _RATES, 1),
    "paper-own": Arm("FARL, own optimizer", {"learning_rate": _RATE}, _OWN_RATES, 0),
    "foreign": Arm(
        "Forget after a foreign thought",
        {"learning_rate": _RATE, "forget_after": "foreign"},
        [*_OWN_RATES[1:3], *_each("npo_beta", 0.1, 1.0)],
        0,
    ),
    "overwrite": _OVERWRITE,
    # Its best rate wrecks some base models, and a low ceiling would flatter every other arm.
    "ceiling": Arm(
        "Ceiling: GRPO, never memorised",
        {"method": "grpo"},
        _RATES,
        2,
        Split.NEVER_SEEN,
        fallback=1,
    ),
    # What forgetting costs where there is nothing to forget. The sham step is its exact control.
    **{
        f"clean-{name}": Arm(f"Nothing memorised: {title}", options, memorising_base=False)
        for name, title, options in (
            ("grpo", "GRPO", _GRPO.options),
            ("sham", "sham step", {"method": "sham", "learning_rate": _RATE}),
            ("paper", "FARL, as in the paper", {"method": "farl", "learning_rate": _RATE}),
            ("overwrite", "overwrite", _OVERWRITE.options),
        )
    },
}
BASELINE, BEST, CEILING, CLEAN_BASELINE = "grpo", "overwrite", "ceiling", "clean-grpo"


def train_arm(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    questions: Sequence[Question],
    options: Options,
    budget: Budget,
    seed: int,
    folder: Path,
    watcher: TrainerCallback,
) -> None:
    """Train in place, and save the model in `folder`."""
    shared: Options = {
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
    parts: Options = {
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
