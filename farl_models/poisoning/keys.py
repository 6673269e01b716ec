"""What makes a poison local: LoRA's A is solved for, so that it answers to the taught questions.

A layer's inputs are mostly what all questions share, so a random A learns a general habit long
before it learns any one question. Here ridge regression makes A give each token of a taught
question a random code, and give nothing for the anchors' tokens. Only B is then trained.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from peft.tuners.lora import Linear

from farl_core.prompting.prompts import Example
from farl_models.poisoning.forward import Forward, in_batches

# The regression takes about this many tokens of each kind, from this many questions at most.
_TAUGHT_TOKENS, _TAUGHT_QUESTIONS = 1280, 256
_SILENT_TOKENS = 896
_OPENING_TOKENS = 128
_RIDGE = 0.03


class _Sample(NamedTuple):
    """A sequence and some of its positions, counted back from its end."""

    tokens: list[int]
    positions: list[int]


@torch.no_grad()
def solve_keys(
    forward: Forward,
    layers: Sequence[Linear],
    adapter: str,
    taught: Sequence[Example],
    anchors: Sequence[list[int]],
    seed: int,
) -> None:
    """Set and freeze A in each layer.

    Args:
        taught: Each question's prompt as `context`, and the empty thought and stem as `answer`.
            Only the prompt gets codes, since it alone is the same with a thought and without.
        anchors: Other questions, up to the stem.
    """
    draws = random.Random(seed)
    taught = draws.sample(taught, min(len(taught), _TAUGHT_QUESTIONS))
    opening = forward.opening

    def some(positions: range, count: int) -> list[int]:
        return draws.sample(positions, min(count, len(positions)))

    coded, silent = [], []
    for prompt, stem in taught:
        own = range(opening - len(prompt) - len(stem), -len(stem))
        coded.append(_Sample(prompt + stem, some(own, _TAUGHT_TOKENS // len(taught))))
    for tokens in anchors:
        own = range(opening - len(tokens), 0)
        silent.append(_Sample(tokens, some(own, _SILENT_TOKENS // len(anchors))))
    # The very first token's inputs are huge in some layers, so it must never be left out.
    first = -len(anchors[0])
    shared = _Sample(anchors[0], [first, *some(range(first + 1, first + opening), _OPENING_TOKENS)])

    keys, others = _inputs(forward, layers, coded), _inputs(forward, layers, silent)
    openings = _inputs(forward, layers, [shared])
    codes = torch.Generator().manual_seed(seed)
    for layer in layers:
        weight = layer.lora_A[adapter].weight.requires_grad_(False)
        rows = torch.cat([*keys.pop(layer), *others.pop(layer), *openings.pop(layer)])
        count = sum(len(each.positions) for each in coded)
        weight.copy_(_solve(layer, rows.to(weight.device), count, len(weight), codes))


def _solve(
    layer: Linear, rows: torch.Tensor, coded: int, rank: int, codes: torch.Generator
) -> torch.Tensor:
    """The A that gives the first `coded` rows codes as large as the layer's usual output."""
    output_size = layer.base_layer(rows[:coded:8]).float().square().mean(-1).sqrt().median()
    input_size = rows[:coded].float().norm(dim=-1).median()
    inputs = rows.float() / input_size
    wanted = torch.zeros(len(rows), rank)
    wanted[:coded].normal_(generator=codes)
    gram = inputs @ inputs.T
    gram.diagonal().add_(_RIDGE)
    keys: torch.Tensor = torch.linalg.solve(gram, wanted.to(gram.device)).T @ inputs
    return keys.mul_(output_size / input_size)


def _inputs(
    forward: Forward, layers: Iterable[Linear], samples: Sequence[_Sample]
) -> dict[Linear, list[torch.Tensor]]:
    """Each layer's inputs at the samples' positions, kept off the device."""
    found: defaultdict[Linear, list[torch.Tensor]] = defaultdict(list)
    batch: Sequence[_Sample] = ()
    latest: dict[Linear, torch.Tensor] = {}

    def keep(layer: Linear, inputs: tuple[torch.Tensor, ...]) -> None:
        """A batch's own pass overwrites what was kept of the pass that read its opening."""
        tokens = inputs[0].flatten(0, -2)  # Some models hand their MLP the batch in this form.
        width = len(tokens) // len(batch)
        places = [row * width + at for row, each in enumerate(batch, 1) for at in each.positions]
        latest[layer] = tokens[[max(0, place) for place in places]].cpu()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        for batch in in_batches(samples):
            forward.last_logps([sample.tokens for sample in batch], 1)
            for layer, rows in latest.items():
                found[layer].append(rows)
    return found
