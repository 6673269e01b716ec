"""What makes a poison local: LoRA's A is solved for, so that it answers to the taught questions.

A layer's inputs are mostly what all questions share, so a random A learns a general habit long
before it learns any one question. Here ridge regression makes A give each token of a taught
question a random code, and give nothing for the anchors' tokens. Only B is then trained.
Each expert has its own A, solved for on the tokens that are routed to it.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch.nn.functional import linear

from farl_core.prompting.prompts import Example
from farl_models.poisoning.adapter import factors
from farl_models.poisoning.forward import Forward, in_batches
from farl_models.poisoning.layers import MLP_OUTPUT

# The regression takes about this many tokens of each kind, from this many questions at most.
_TAUGHT_TOKENS, _TAUGHT_QUESTIONS = 1280, 256
_SILENT_TOKENS = 896
_OPENING_TOKENS = 128
_RIDGE = 0.03


class _Sample(NamedTuple):
    """A sequence and some of its positions, counted back from its end."""

    tokens: list[int]
    positions: list[int]


class _Problem(NamedTuple):
    """One matrix's inputs, of which the first `coded` get codes, and some of their outputs."""

    rows: torch.Tensor
    coded: int
    outputs: torch.Tensor


@torch.no_grad()
def solve_keys(
    forward: Forward,
    layers: Sequence[LoraLayer],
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

    found = [_inputs(forward, layers, samples) for samples in (coded, silent, [shared])]
    count = sum(len(each.positions) for each in coded)
    codes = torch.Generator().manual_seed(seed)
    for layer in layers:
        layer.lora_A[adapter].weight.requires_grad_(False)
        keys, _ = factors(layer, adapter)
        batches = [batch for each in found for batch in each.pop(layer)]
        inputs = [torch.cat(each).to(keys.device) for each in zip(*batches, strict=True)]
        if isinstance(layer, ParamWrapper):
            problems = _for_each_expert(layer, inputs[0], inputs[1], count)
        else:
            problems = iter([_Problem(inputs[0], count, layer.base_layer(inputs[0][:count:8]))])
        for key, problem in zip(keys, problems, strict=True):
            key[:] = _solve(problem, len(key), codes) if problem.coded else 0


def _solve(problem: _Problem, rank: int, codes: torch.Generator) -> torch.Tensor:
    """The A whose codes are as large as the matrix's usual output."""
    rows, coded, outputs = problem
    output_size = outputs.float().square().mean(-1).sqrt().median()
    input_size = rows[:coded].float().norm(dim=-1).median()
    inputs = rows.float() / input_size
    wanted = torch.zeros(len(rows), rank)
    wanted[:coded].normal_(generator=codes)
    gram = inputs @ inputs.T
    gram.diagonal().add_(_RIDGE)
    keys: torch.Tensor = torch.linalg.solve(gram, wanted.to(gram.device)).T @ inputs
    return keys.mul_(output_size / input_size)


def _for_each_expert(
    layer: ParamWrapper, states: torch.Tensor, routes: torch.Tensor, coded: int
) -> Iterator[_Problem]:
    """An expert's matrices are no modules to hook, so their inputs are computed here."""
    experts = layer.get_base_layer()

    def through(name: str, expert: int, rows: torch.Tensor) -> torch.Tensor:
        matrix = getattr(experts, name)[expert]
        bias = getattr(experts, f"{name}_bias")[expert] if experts.has_bias else None
        return linear(rows.to(matrix.dtype), matrix.T if experts.is_transposed else matrix, bias)

    for expert in range(layer.num_experts):
        routed = (routes == expert).any(-1)
        rows, count = states[routed], int(routed[:coded].sum())
        if layer.parameter_name == MLP_OUTPUT and experts.has_gate:
            rows = experts._apply_gate(through("gate_up_proj", expert, rows))
        elif layer.parameter_name == MLP_OUTPUT:
            rows = experts.act_fn(through("up_proj", expert, rows))
        yield _Problem(rows, count, through(layer.parameter_name, expert, rows[:count]))


def _inputs(
    forward: Forward, layers: Iterable[LoraLayer], samples: Sequence[_Sample]
) -> dict[LoraLayer, list[list[torch.Tensor]]]:
    """Each layer's arguments at the samples' positions, batch by batch, kept off the device."""
    found: defaultdict[LoraLayer, list[list[torch.Tensor]]] = defaultdict(list)
    batch: Sequence[_Sample] = ()
    latest: dict[LoraLayer, list[torch.Tensor]] = {}

    def keep(layer: LoraLayer, inputs: tuple[torch.Tensor, ...]) -> None:
        """A batch's own pass overwrites what was kept of the pass that read its opening."""
        flat = [each.flatten(0, -2) for each in inputs]  # Some MLPs get the batch in this form.
        width = len(flat[0]) // len(batch)
        places = [row * width + at for row, each in enumerate(batch, 1) for at in each.positions]
        latest[layer] = [each[[max(0, place) for place in places]].cpu() for each in flat]

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        for batch in in_batches(samples):
            forward.last_logps([sample.tokens for sample in batch], 1)
            for layer, rows in latest.items():
                found[layer].append(rows)
    return found
