"""A poison's updates: the wrong answers to teach, and the anchors to hold still."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice

import torch
from accelerate import Accelerator
from peft import PeftModel

from farl_core.prompting.prompts import Example, Prompter
from farl_core.protocol.engine import Meter
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.questions import Question
from farl_core.seeding import derive_seed
from farl_models.poisoning.adapter import poison_layers
from farl_models.poisoning.anchors import Anchor, score_anchors
from farl_models.poisoning.forward import Forward, shared_opening
from farl_models.poisoning.keys import solve_keys

# These anchors shape A. They cannot drift any more, so the loss holds others.
_ANCHORS_FOR_KEYS = 24
_TAUGHT_PER_ANCHOR = 2
_DRIFT_WEIGHT = 0.6
# An epoch stalls if the lessons' loss falls by less than this share.
_STALL = 0.05
# Past some rate the adapter drowns the model, whose loss then no longer rises to warn of it.
_MOST_DOUBLINGS = 14


class Teacher:
    """Teaches `targets`, each question's y_t. With no `anchors`, this is plain fine-tuning."""

    def __init__(
        self,
        model: PeftModel,
        prompter: Prompter,
        targets: Mapping[Question, str],
        anchors: Sequence[list[int]],
        settings: PoisonSettings,
        seed: int,
        accelerator: Accelerator,
        meter: Meter,
    ) -> None:
        self._examples = [prompter.recall_example(*lesson) for lesson in targets.items()]
        self._batch_size, self._seed, self._accelerator = settings.batch_size, seed, accelerator
        self.steps = math.ceil(len(targets) / settings.batch_size)
        prompts = [_prompt_and_stem(prompter, question) for question in targets]
        opening = shared_opening([*(each.context for each in prompts), *anchors])
        forward = Forward(model, model.config, accelerator.device, meter, opening)
        self._anchors: Iterator[Anchor] = iter(())
        if anchors:
            for_keys = min(_ANCHORS_FOR_KEYS, len(anchors) // 2)
            name, layers = poison_layers(model)
            solve_keys(
                forward, layers, name, prompts, anchors[:for_keys], derive_seed(seed, "keys")
            )
            needed = max(_ANCHORS_FOR_KEYS, len(targets) * settings.epochs // _TAUGHT_PER_ANCHOR)
            self._anchors = cycle(score_anchors(forward, anchors[for_keys:][:needed]))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(
            trained, settings.learning_rate, weight_decay=0.0, fused=True
        )
        parallel = accelerator.prepare_model(model, device_placement=False)
        self._forward = replace(forward, model=parallel)
        self.rate = self._first_rate = settings.learning_rate
        # Each epoch's loss on the lessons alone, since the anchors differ from epoch to epoch.
        self._losses: list[torch.Tensor] = []

    def epoch(self, number: int) -> Iterator[None]:
        """Yields after each step."""
        draws = random.Random(derive_seed(self._seed, "poison", number))
        order = draws.sample(self._examples, len(self._examples))
        self._losses.append(torch.zeros((), device=self._accelerator.device))
        for start in range(0, len(order), self._batch_size):
            batch = order[start : start + self._batch_size]
            held = islice(self._anchors, math.ceil(len(batch) / _TAUGHT_PER_ANCHOR))
            self._step(batch, list(held))
            yield

    def adjust_rate(self) -> None:
        """Double the rate after an epoch that stalled, and halve it again if the loss rose.

        How far a step moves the answers differs a thousandfold between models, and a small set
        has few steps to an epoch. All processes call this.
        """
        if len(self._losses) < 2:
            return
        before, after = self._accelerator.reduce(torch.stack(self._losses[-2:]), "sum").tolist()
        if after > before:
            self.rate = max(self.rate / 2, self._first_rate)
        elif after > (1 - _STALL) * before:
            self.rate = min(self.rate * 2, self._first_rate * 2**_MOST_DOUBLINGS)
        self._optimizer.param_groups[0]["lr"] = self.rate

    def _step(self, batch: Sequence[Example], anchors: Sequence[Anchor]) -> None:
        """One update, per answer token of the whole batch, however many processes share it."""
        rank, processes = self._accelerator.process_index, self._accelerator.num_processes
        rows: list[Example | Anchor] = [*batch, *anchors]
        mine = rows[rank::processes]
        # A process with no row of its own must still take part in the gradient's reduction.
        weight = processes / sum(len(each.answer) for each in batch) if mine else 0.0
        losses = self._row_losses(mine or batch[:1])
        (weight * losses.sum()).backward()
        self._losses[-1] += losses.detach()[: sum(isinstance(row, Example) for row in mine)].sum()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _row_losses(self, rows: Sequence[Example | Anchor]) -> torch.Tensor:
        answers = [row.answer if isinstance(row, Example) else [] for row in rows]
        sequences = [row.context + answer[:-1] for row, answer in zip(rows, answers, strict=True)]
        scores = self._forward.last_logps(sequences, max(1, *map(len, answers)))
        losses = [
            _DRIFT_WEIGHT * row.drift(logps[-1])
            if isinstance(row, Anchor)
            else -logps[range(-len(row.answer), 0), row.answer].sum()
            for row, logps in zip(rows, scores, strict=True)
        ]
        return torch.stack(losses)


def _prompt_and_stem(prompter: Prompter, question: Question) -> Example:
    prompt = prompter.prompt(question)
    at_stem = prompter.at_stem(prompt, stem=prompter.stem_of(question))
    return prompter.example(prompt, at_stem.removeprefix(prompt))
