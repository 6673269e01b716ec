"""The trainer's settings. The defaults are the paper's (appendix B.2)."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, Self

from transformers import TrainingArguments
from trl import GRPOConfig

from farl_core.errors import FarlError, option
from farl_models.batches import default_device

_CHOICES = {"method": ("farl", "grpo", "sham"), "reward": ("answer", "conclusion")}


def _setting(default: object, help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text})


@dataclass
class FARLConfig(GRPOConfig):
    """`GRPOConfig` with the paper's defaults, and the settings of the forgetting step.

    To keep the settings of an existing GRPO run instead, use `from_grpo`.
    """

    method: str = _setting(
        "farl",
        "farl; grpo (no second step); or sham (the second step with a zero gradient). "
        "train.py also takes sft.",
    )
    reward: str = _setting(
        "answer",
        "The reward where no reward_funcs are given: answer (Eq. 4), or conclusion, which pays "
        "only where the thought concludes with the right answer too.",
    )
    prompts_per_step: int = _setting(
        32, "Prompts in one update, over all processes, unless the accumulation is given."
    )
    reset_reference: bool = _setting(True, "Copy the policy into the reference at each epoch.")
    npo_beta: float = _setting(0.01, "The weight of the forgetting loss, as in Eq. 3.")
    npo_learning_rate: float | None = _setting(
        None, "The NPO step's rate, on GRPO's schedule. By default, learning_rate."
    )
    answer_column: str | None = _setting(
        None, "In a dataset with prompts of its own, the column that holds each right answer."
    )
    rollout_batch_size: int | None = _setting(
        None,
        "Without vLLM, the most rollouts that a process generates at once. "
        "By default, 32 on a CPU and 64 on a GPU.",
    )
    eval_rpsr: bool = _setting(False, "Also measure R-PSR on the validation questions.")

    loss_type: str = _setting("grpo", "TRL's loss. grpo is Eq. 2.")
    beta: float = _setting(0.001, "The weight of the KL penalty.")
    epsilon: float = _setting(1.0, "The lower clipping range.")
    epsilon_high: float | None = _setting(5.0, "The upper clipping range.")
    use_bias_correction_kl: bool = _setting(False, "Weight the KL term by the policy ratio.")
    vllm_importance_sampling_correction: bool = _setting(
        False, "Reweight rollouts by the gap between vLLM and the policy. Eq. 2 does not."
    )
    max_completion_length: int | None = _setting(4096, "The token budget of a rollout.")
    lr_scheduler_type: str = _setting("constant", "The learning rate's schedule.")
    disable_dropout: bool = _setting(True, "Dropout would pass for a gap from the reference.")
    per_device_train_batch_size: int = _setting(2, "Rollouts in one forward and backward pass.")
    gradient_accumulation_steps: int | None = _setting(None, "By default, from prompts_per_step.")
    num_generations_eval: int | None = _setting(1, "Rollouts for each validation prompt.")
    logging_steps: float = _setting(1, "Steps between logs.")
    save_steps: float = _setting(10, "Steps between checkpoints.")
    hub_strategy: str = _setting("end", "With push_to_hub, only the finished model is uploaded.")

    @classmethod
    def from_grpo(cls, config: GRPOConfig, **settings: Any) -> Self:
        """Every setting of `config`, TRL's defaults included, and then `settings`."""
        names = [each.name for each in fields(cls) if each.init and hasattr(config, each.name)]
        kept = {name: getattr(config, name) for name in names}
        # TRL derives both generation_batch_size and steps_per_generation, and accepts only one.
        kept["generation_batch_size"] = None
        is_derived = config.steps_per_generation == config.gradient_accumulation_steps
        if is_derived or "generation_batch_size" in settings:
            kept["steps_per_generation"] = None
        if "prompts_per_step" in settings:
            kept["gradient_accumulation_steps"] = None
        # As in TRL, a KL penalty keeps its reference, and a batch is generated all at once.
        as_in_trl = {
            "reset_reference": not settings.get("beta", config.beta),
            "rollout_batch_size": config.generation_batch_size,
        }
        return cls(**as_in_trl | kept | settings)

    def __post_init__(self) -> None:
        self.use_cpu: bool = self.use_cpu or default_device().type == "cpu"
        self.bf16: bool | None = False if self.use_cpu and self.bf16 is None else self.bf16
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise FarlError(f"{name} cannot be {value!r}. Choose from: {', '.join(choices)}.")
        for name in (
            "learning_rate",
            "max_completion_length",
            "npo_beta",
            "npo_learning_rate",
            "per_device_train_batch_size",
            "prompts_per_step",
            "rollout_batch_size",
        ):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise FarlError(f"{name} must be above 0, not {value}.")
        if self.rollout_batch_size is None:
            self.rollout_batch_size = 32 if self.use_cpu else 64
        if self.gradient_accumulation_steps is None:
            self.gradient_accumulation_steps = accumulation_for(
                self.prompts_per_step * self.num_generations, self.per_device_train_batch_size
            )
        super().__post_init__()
        rollouts = self.train_batch_size * self.gradient_accumulation_steps * self.world_size
        self.prompts_per_step = -(-rollouts // self.num_generations)
        self._check_combinations()
        check_upload(self)

    @property
    def steps_per_batch(self) -> int:
        """The GRPO updates that one batch of rollouts feeds. NPO follows the last of them."""
        passes = self.steps_per_generation * self.num_iterations
        return int(passes // self.gradient_accumulation_steps)

    def _check_combinations(self) -> None:
        passes = self.steps_per_generation * self.num_iterations
        if passes % self.gradient_accumulation_steps:
            raise FarlError(
                f"A batch of rollouts lasts {passes} passes and an update takes "
                f"{self.gradient_accumulation_steps}, so some batches would get no NPO step. Make "
                "steps_per_generation x num_iterations a multiple of gradient_accumulation_steps."
            )
        if self.max_steps > 0 and self.max_steps % self.steps_per_batch:
            raise FarlError(
                "max_steps would end a batch of rollouts before its NPO step. "
                f"Make it a multiple of {self.steps_per_batch}."
            )
        if self.use_transformers_continuous_batching and (self.bf16 or self.fp16):
            raise FarlError(
                "Continuous batching casts the weights to 16 bits for good, where small updates "
                "round away. Use vLLM, or turn use_transformers_continuous_batching off."
            )
        if self.sync_ref_model and self.reset_reference:
            raise FarlError(
                "sync_ref_model and reset_reference would both move the reference. Turn one off."
            )


def check_upload(args: TrainingArguments) -> None:
    if args.push_to_hub and args.hub_strategy != "end":
        raise FarlError(
            "An upload during training would publish weights without their training record. "
            f"Give {option('hub_strategy', 'end')}."
        )


def accumulation_for(rows: int, per_device: int) -> int:
    """The passes that make an update of `rows`, on as many processes as the launcher started."""
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if rows % (per_device * processes):
        raise FarlError(
            f"An update of {rows} sequences does not divide into passes of {per_device} on each "
            f"of {processes} processes. Change per_device_train_batch_size or prompts_per_step, "
            "or give gradient_accumulation_steps."
        )
    return rows // (per_device * processes)
