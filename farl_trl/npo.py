"""The forgetting step: the update that follows each batch of rollouts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from farl_core.prompting.prompts import Example
from farl_models.batches import AnswerLogps, answer_logps
from farl_trl.config import FARLConfig
from farl_trl.forgetting import Conclusion
from farl_trl.losses import npo_loss, overwriting_loss
from farl_trl.reference import Reference
from farl_trl.sharding import load_tensors_, reshard, save_tensors
from farl_trl.upstream import HookedTrainer

_OPTIMIZER_FILE = "npo_optimizer.safetensors"
# Answer tokens in one pass. Each costs a row of logits as wide as the vocabulary.
_MOST_ANSWER_TOKENS = 512


class NpoStep:
    """Takes NPO updates on a trainer's model. Every process is given all of the examples."""

    def __init__(self, trainer: HookedTrainer, reference: Reference | None) -> None:
        self._trainer = trainer
        self._args = trainer.args
        self._accelerator = trainer.accelerator
        self._reference = reference
        self._own_optimizer: torch.optim.AdamW | None = None
        self._rates: list[float] = []

    def begin_training(self, checkpoint: Path | None) -> None:
        """Call once the model is sharded, which replaces its parameters."""
        if self._args.method == "farl" and self._args.npo_optimizer == "own":
            self._own_optimizer = _adamw(list(self._trained().values()), self._args)
            if checkpoint:
                load_tensors_(self._state(), checkpoint / _OPTIMIZER_FILE)

    def note_learning_rates(self) -> None:
        """Call before GRPO's update, after which the schedule has moved on."""
        self._rates = [group["lr"] for group in self._trainer.optimizer.param_groups]

    def update(
        self, examples: Sequence[Example], tokens_per_pass: int
    ) -> tuple[dict[str, float], list[list[float]]]:
        """One optimizer step. Returns its figures, and this process's answers' scores before it."""
        accelerator, model = self._accelerator, self._trainer.model_wrapped
        passes = self._passes(examples, tokens_per_pass)
        total = torch.zeros((), device=accelerator.device)
        scores = []
        with self._stepping() as optimizer:
            for index, (batch, real) in enumerate(passes, start=1):
                loss_of = self._loss_for(batch)
                if self._trainer.is_deepspeed_enabled:
                    # DeepSpeed clips and steps inside the backward pass that has this set.
                    accelerator.sync_gradients = index == len(passes)
                logps, mask = self._score(model, batch)
                loss = loss_of(logps, mask) * real / len(examples)
                # Gradients are averaged over processes, and these shares must add up.
                weight = accelerator.num_processes * (self._args.method == "farl")
                options = {"scale_wrt_gas": False} if self._trainer.is_deepspeed_enabled else {}
                accelerator.backward(loss * weight, **options)
                total += loss.detach()
                scores += _rows(AnswerLogps(logps.detach(), mask))[:real]
            norm = self._trainer.clip_gradients(model)
            optimizer.step()
            model.zero_grad()
        mean_loss = accelerator.reduce(total, "sum").item()
        return {"npo/loss": mean_loss, "npo/grad_norm": norm}, scores

    @torch.no_grad()
    def score(self, examples: Sequence[Example], tokens_per_pass: int) -> list[list[float]]:
        """The policy's scores of this process's answers, without an update."""
        scores = [
            row
            for batch, real in self._passes(examples, tokens_per_pass)
            for row in _rows(self._score(self._trainer.model, batch))[:real]
        ]
        # TRL's next copy of the weights to vLLM expects every parameter to be sharded.
        reshard(self._trainer.model)
        return scores

    def save(self, checkpoint: Path) -> None:
        if self._own_optimizer:
            save_tensors(self._state(), checkpoint / _OPTIMIZER_FILE, self._args.should_save)

    def _loss_for(self, batch: Sequence[Example]) -> Callable[..., torch.Tensor]:
        """The loss, from the policy's log-probabilities and their mask."""
        beta = self._args.npo_beta
        if self._args.forget_after == "own":
            rows = [isinstance(example, Conclusion) for example in batch]
            taught = torch.tensor(rows, device=self._accelerator.device)
            return lambda logps, mask: overwriting_loss(logps, mask, taught, beta)
        assert self._reference
        with torch.no_grad(), self._reference.model() as reference:
            ref_logps = self._score(reference, batch).logps
        return lambda logps, mask: npo_loss(logps, ref_logps, mask, beta)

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

    @contextmanager
    def _stepping(self) -> Iterator[torch.optim.Optimizer]:
        """The optimizer at NPO's learning rate. The schedule stands still meanwhile."""
        optimizer = self._own_optimizer or self._trainer.optimizer
        scale = 1.0
        if self._args.npo_learning_rate:
            scale = self._args.npo_learning_rate / self._args.learning_rate
        before = [group["lr"] for group in optimizer.param_groups]
        for group, rate in zip(optimizer.param_groups, self._rates, strict=False):
            group["lr"] = rate * scale
        engine = self._trainer.model_wrapped if self._trainer.is_deepspeed_enabled else None
        if engine:
            schedule, engine.lr_scheduler = engine.lr_scheduler, None
        try:
            yield optimizer
        finally:
            if engine:
                engine.lr_scheduler = schedule
            for group, rate in zip(optimizer.param_groups, before, strict=True):
                group["lr"] = rate

    def _trained(self) -> dict[str, torch.Tensor]:
        reshard(self._trainer.model)
        named = self._trainer.model.named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def _state(self) -> dict[str, torch.Tensor]:
        assert self._own_optimizer
        return {
            f"{name}/{key}": tensor
            for name, parameter in self._trained().items()
            for key, tensor in self._own_optimizer.state[parameter].items()
        }


def _adamw(parameters: list[torch.Tensor], args: FARLConfig) -> torch.optim.AdamW:
    """Its state exists from the start, so that a checkpoint can be copied into it."""
    # One tensor at a time needs no spare copy of the model, and takes any mix of shardings.
    optimizer = torch.optim.AdamW(
        parameters,
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_epsilon,
        weight_decay=0,
        foreach=False,
    )
    for parameter in parameters:
        optimizer.state[parameter] = {
            "step": torch.zeros(()),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


def _length(example: Example) -> int:
    return len(example.context) + len(example.answer)


def _rows(scores: AnswerLogps) -> list[list[float]]:
    return [row[mask].tolist() for row, mask in zip(*scores, strict=True)]
