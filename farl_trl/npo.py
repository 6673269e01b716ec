"""The forgetting step: the update that follows each batch of rollouts."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch.nn.functional import logsigmoid

from farl_core.prompting.prompts import Example
from farl_models.batches import AnswerLogps, answer_logps
from farl_trl.checkpoints import RecordingTrainer
from farl_trl.upstream import temporarily

# Answer tokens in one pass. Each costs a row of logits as wide as the vocabulary.
_MOST_ANSWER_TOKENS = 512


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
