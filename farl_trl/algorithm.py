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
from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
from accelerate.logging import get_logger
from accelerate.utils import gather_object
from torch.nn.functional import logsigmoid
from transformers import TrainerCallback, TrainerControl, TrainerState

from farl_core.errors import option
from farl_core.prompting.prompts import Example
from farl_models.batches import AnswerLogps, answer_logps, attention_for_any_shape
from farl_trl.checkpoints import RecordingTrainer
from farl_trl.config import FARLConfig
from farl_trl.rollouts import REWARDS, Rollout, batch_figures
from farl_trl.upstream import temporarily

# Answer tokens in one pass. Each costs a row of logits as wide as the vocabulary.
_MOST_ANSWER_TOKENS = 512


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
            advice = (
                f"Read some with {option('log_completions', True)}. If the model closes its "
                f"thought in an unusual way, give {option('thought_marks')}."
                if any(each.finished for each in rollouts)
                else f"All ran into the token budget, so raise {option('max_completion_length')}."
            )
            self._warn(f"No rollout of this batch gave a readable answer, so rewards tie. {advice}")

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


def npo_loss(
    logps: torch.Tensor, ref_logps: torch.Tensor, mask: torch.Tensor, beta: float
) -> torch.Tensor:
    """Eq. 3: the mean over rows of `-beta * log sigmoid(-mean log-ratio of the row's answer)`.

    As printed in the paper, `beta` weights the loss and is not a temperature inside the sigmoid.

    Args:
        logps: The policy's log-probability of each token, batch x tokens.
        ref_logps: The reference's, which take no gradient.
        mask: True or 1 at the answer's tokens.
        beta: The loss's weight.
    """
    log_ratios = torch.where(mask.bool(), logps - ref_logps.detach(), 0)
    return -beta * logsigmoid(-log_ratios.sum(-1) / mask.sum(-1).clamp(min=1)).mean()


class NpoStep:
    """Takes NPO updates on a trainer's model. Every process is given all of the examples."""

    def __init__(self, trainer: RecordingTrainer) -> None:
        self._trainer = trainer
        self._accelerator = trainer.accelerator
        self._rates: list[float] = []

    def note_learning_rates(self) -> None:
        """Call before GRPO's update, after which the schedule has moved on."""
        self._rates = self._current_rates()

    def update(
        self, examples: Sequence[Example], tokens_per_pass: int
    ) -> tuple[dict[str, float], list[list[float]]]:
        """One optimizer step. Returns its figures, and what `score` gave just before it."""
        trainer, accelerator, args = self._trainer, self._accelerator, self._trainer.args
        assert trainer.reference
        model, on_deepspeed = trainer.model_wrapped, trainer.is_deepspeed_enabled
        passes = self._passes(examples, tokens_per_pass)
        # Undo the averaging of gradients over processes. The sham step has weight 0.
        weight = accelerator.num_processes * (args.method == "farl")
        total = torch.zeros((), device=accelerator.device)
        scores = []
        next_rates = self._current_rates()
        scale = args.npo_learning_rate / args.learning_rate if args.npo_learning_rate else 1.0
        self._set_rates([rate * scale for rate in self._rates])
        # DeepSpeed clips, steps and advances its schedule in the pass that has `sync_gradients`.
        with temporarily(model, "lr_scheduler", None) if on_deepspeed else nullcontext():
            for index, (batch, real) in enumerate(passes, start=1):
                with torch.no_grad(), trainer.reference.model() as reference:
                    ref_logps = self._score(reference, batch).logps
                if on_deepspeed:
                    accelerator.sync_gradients = index == len(passes)
                logps, mask = self._score(model, batch)
                loss = npo_loss(logps, ref_logps, mask, args.npo_beta) * real / len(examples)
                options = {"scale_wrt_gas": False} if on_deepspeed else {}
                accelerator.backward(loss * weight, **options)
                total += loss.detach()
                scores += _rows(AnswerLogps(logps.detach(), mask))[:real]
        norm = trainer.clip_gradients(model)
        trainer.optimizer.step()
        model.zero_grad()
        self._set_rates(next_rates)
        mean_loss = accelerator.reduce(total, "sum").item()
        return {"npo/loss": mean_loss, "npo/grad_norm": norm}, scores

    @torch.no_grad()
    def score(self, examples: Sequence[Example], tokens_per_pass: int) -> list[list[float]]:
        """The policy's log-probability of each answer token, for this process's examples."""
        return [
            row
            for batch, real in self._passes(examples, tokens_per_pass)
            for row in _rows(self._score(self._trainer.model, batch))[:real]
        ]

    def _score(self, model: torch.nn.Module, batch: Sequence[Example]) -> AnswerLogps:
        # Not TRL's fused head, which divides the logits by the sampling temperature.
        with self._accelerator.autocast():
            return answer_logps(model, batch, self._accelerator.device)

    def _passes(self, examples: Sequence[Example], tokens: int) -> list[tuple[list[Example], int]]:
        """This process's batches, each with its count of real examples.

        All processes must make the same number of passes, so one may get a stand-in that counts 0.
        """
        rank, processes = self._accelerator.process_index, self._accelerator.num_processes
        waiting = sorted(examples, key=_length, reverse=True)
        widest = max(len(example.answer) for example in examples)
        passes = []
        while waiting:
            rows = max(1, min(tokens // _length(waiting[0]), _MOST_ANSWER_TOKENS // widest))
            taken, waiting = waiting[: rows * processes], waiting[rows * processes :]
            own = taken[rank::processes]
            passes.append((own or taken[-1:], len(own)))
        return passes

    def _current_rates(self) -> list[float]:
        return [group["lr"] for group in self._trainer.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self._trainer.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


def _length(example: Example) -> int:
    return len(example.context) + len(example.answer)


def _rows(scores: AnswerLogps) -> list[list[float]]:
    return [row[mask].tolist() for row, mask in zip(*scores, strict=True)]
