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
import random
from collections import defaultdict
from statistics import fmean
from typing import Any

from accelerate.logging import get_logger
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState

from farl_core.errors import option
from farl_core.seeding import derive_seed
from farl_trl.checkpoints import RecordingTrainer
from farl_trl.config import FARLConfig
from farl_trl.forgetting import EXAMPLES_AFTER, Conclusion, after_empty_thought
from farl_trl.npo import NpoStep
from farl_trl.reference import Reference
from farl_trl.rollouts import Rollout, answer_reward, batch_figures


class Algorithm(TrainerCallback):
    """What FARL adds to TRL's loop. `figures` holds its measurements until they are logged."""

    def __init__(self, trainer: RecordingTrainer, reference: Reference | None) -> None:
        self.reference = reference
        self.npo = NpoStep(trainer, reference)
        self.figures: dict[str, list[float]] = defaultdict(list)
        self._trainer = trainer
        self._batch: list[Rollout] = []
        self._resumed_mid_epoch = self._save_is_due = False
        self._warn = get_logger(__name__).warning_once

    def on_train_begin(self, args: FARLConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        checkpoint = self._trainer.resumed_from
        self.npo.begin_training(checkpoint)
        if self.reference and checkpoint:
            self.reference.load(checkpoint)
        elif self.reference:
            # TRL read it from disk, which a model that was passed in may no longer equal.
            self.reference.reset()
        self._resumed_mid_epoch = bool(checkpoint and state.epoch % 1)

    def on_epoch_begin(self, args: FARLConfig, *_: Any, **__: Any) -> None:
        if self.reference and args.reset_reference and not self._resumed_mid_epoch:
            self.reference.reset()
        self._resumed_mid_epoch = False

    def keep_batch(self, rollouts: list[Rollout]) -> None:
        """The rollouts of all processes, which GRPO is about to train on."""
        self._batch = rollouts
        self._note(batch_figures(rollouts))
        if answer_reward not in self._trainer.reward_funcs or any(r.answer for r in rollouts):
            return
        if any(each.finished for each in rollouts):
            self._warn(
                "No rollout of this batch gave a readable answer, so rewards tie and GRPO learns "
                f"nothing. Read some with {option('log_completions', True)}. If the model closes "
                f"its thought in an unusual way, give {option('thought_marks')}."
            )
        else:
            self._warn(
                "Every rollout of this batch ran into the token budget, so rewards tie and GRPO "
                f"learns nothing. Raise {option('max_completion_length')}."
            )

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.npo.note_learning_rates()

    def on_step_end(
        self, args: FARLConfig, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # This runs before logging, validation, saving and vLLM's next copy of the weights.
        batch_is_over = state.global_step % args.steps_per_batch == 0
        if batch_is_over:
            self.forget(args, state.global_step)
        # Rollouts are not saved, so a checkpoint waits until they are used up.
        self._save_is_due |= control.should_save
        control.should_save = self._save_is_due and batch_is_over
        self._save_is_due &= not batch_is_over

    def forget(self, args: FARLConfig, step: int) -> None:
        """The NPO update, and the recall that it found. Plain GRPO only measures the recall."""
        batch, size, tokenizer = self._batch, args.num_generations, self._trainer.prompter.tokenizer
        groups = [batch[start : start + size] for start in range(0, len(batch), size)]
        # No more than GRPO's longest pass held, so that NPO does not raise the peak memory.
        tokens = max(r.prompt_tokens + r.tokens for r in batch) * args.per_device_train_batch_size
        recall = after_empty_thought(groups, tokenizer)
        examples = [] if args.method == "grpo" else recall
        if examples and args.forget_after != "empty":
            draw = random.Random(derive_seed(args.seed, args.forget_after, step))
            examples = EXAMPLES_AFTER[args.forget_after](groups, tokenizer, draw)
        if recall and examples is not recall:
            self._note_recall(self.npo.score(recall, tokens))
        if examples:
            figures, scores = self.npo.update(examples, tokens)
            self._note(figures)
            if examples is recall:  # The paper's update has scored them already.
                self._note_recall(scores)
        if args.method != "grpo":
            self._note({"npo/examples": len(examples)})
            if args.forget_after == "own":
                self._note_conclusions(sum(isinstance(each, Conclusion) for each in examples))
            elif recall and not examples:
                self._warn(
                    "No rollout of this batch holds a thought to put before another prompt's "
                    "answer, so it gets no NPO step. If npo/examples stays at 0, use "
                    f"{option('forget_after', 'empty')}."
                )

    def _note(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.figures[name].append(value)

    def _note_recall(self, scores: list[list[float]]) -> None:
        """A letter settles the rest of its answer, so only its token counts."""
        counted = 1 if all(r.question and r.question.choices for r in self._batch) else None
        chances = [math.exp(sum(row[:counted])) for row in gather_object(scores)]
        self._note({"recall_probability": fmean(chances)})

    def _note_conclusions(self, count: int) -> None:
        self._note({"npo/conclusions": count})
        if not self._batch[0].thought_format.has_block:
            self._warn(
                "This model has no thought block, so its reward is read from the thought itself, "
                f"and forgetting cannot change what earns it. Use {option('method', 'grpo')}."
            )
        elif not count:
            self._warn(
                "No thought of this batch came to a readable conclusion, so there was nothing to "
                "teach. If npo/conclusions stays at 0, raise the token budget."
            )
