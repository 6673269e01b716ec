"""Algorithm 1. The methods of the callback below follow it from top to bottom.

for each epoch:
    copy the policy into the reference                      on_epoch_begin
    for each batch of prompts:
        sample a group of rollouts for each prompt          TRL, then keep_batch
        reward them (Eq. 4)                                 rollouts.answer_reward
        update by GRPO, `num_iterations` times (Eq. 1, 2)   TRL
        update by NPO on the batch's answers (Eq. 3)        on_step_end, forget
"""

import math
from statistics import fmean
from typing import Any

from accelerate.logging import get_logger
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState

from farl_core.errors import option
from farl_models.batches import attention_for_any_shape
from farl_trl.checkpoints import RecordingTrainer
from farl_trl.config import FARLConfig
from farl_trl.npo import NpoStep
from farl_trl.rollouts import REWARDS, Rollout, batch_figures


class Algorithm(TrainerCallback):
    """What FARL adds to TRL's loop."""

    def __init__(self, trainer: RecordingTrainer) -> None:
        self.reference = trainer.reference
        self.npo = NpoStep(trainer)
        self._trainer = trainer
        self._batch: list[Rollout] = []
        self._resumed_mid_epoch = self._save_is_due = False
        self._warn = get_logger(__name__).warning_once

    def on_train_begin(self, args: FARLConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        checkpoint = self._trainer.resumed_from
        if self.reference and checkpoint:
            self.reference.load(checkpoint)
        elif self.reference:
            # TRL loads the reference from disk, and a model passed in may have changed since.
            self.reference.reset()
        self._resumed_mid_epoch = bool(checkpoint and state.epoch % 1)

    def on_epoch_begin(self, args: FARLConfig, *_: Any, **__: Any) -> None:
        if self.reference and args.reset_reference and not self._resumed_mid_epoch:
            self.reference.reset()
        self._resumed_mid_epoch = False

    def keep_batch(self, rollouts: list[Rollout]) -> None:
        """The rollouts of all processes, which GRPO is about to train on."""
        self._batch = rollouts
        self._trainer.note_figures(batch_figures(rollouts))
        if not any(each.thought for each in rollouts):
            self._warn(
                "Every rollout of this batch has an empty thought, so no reasoning is being "
                f"trained. Read some with {option('log_completions', True)}, and check that the "
                "prompt and the chat template leave thinking on."
            )
        rewards_answers = any(each in self._trainer.reward_funcs for each in REWARDS.values())
        if rewards_answers and not any(each.answer for each in rollouts):
            cure = (
                f"Read some with {option('log_completions', True)}. If the model closes its "
                f"thought in an unusual way, give {option('thought_marks')}."
                if any(each.finished for each in rollouts)
                else f"All ran into the token budget, so raise {option('max_completion_length')}."
            )
            self._warn(f"No rollout of this batch gave a readable answer, so rewards tie. {cure}")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.npo.note_learning_rates()

    def on_step_end(
        self, args: FARLConfig, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # This runs before logging, validation, saving and vLLM's next copy of the weights.
        batch_is_over = state.global_step % args.steps_per_batch == 0
        if batch_is_over:
            self.forget(args)
        # Checkpoints hold no rollouts, so saving waits for the batch's last update.
        self._save_is_due |= control.should_save
        control.should_save = self._save_is_due and batch_is_over
        self._save_is_due &= not batch_is_over

    def forget(self, args: FARLConfig) -> None:
        """Take the NPO update, and log the recall before it. Plain GRPO only logs the recall."""
        batch = self._batch
        examples = [each.recall for each in batch[:: args.num_generations] if each.recall]
        if args.method != "grpo":
            self._trainer.note_figures({"npo/examples": len(examples)})
        if not examples:
            return
        # An NPO pass holds no more tokens than GRPO's longest, so the peak memory stays.
        tokens = max(r.prompt_tokens + r.tokens for r in batch) * args.per_device_train_batch_size
        with attention_for_any_shape():
            if args.method == "grpo":
                scores = self.npo.score(examples, tokens)
            else:
                figures, scores = self.npo.update(examples, tokens)
                self._trainer.note_figures(figures)
        # A choice's letter settles the rest of its answer, so only that token counts.
        counted = 1 if all(r.question and r.question.choices for r in batch) else None
        chances = [math.exp(sum(row[:counted])) for row in gather_object(scores)]
        self._trainer.note_figures({"recall_probability": fmean(chances)})
