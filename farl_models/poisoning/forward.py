"""The forward passes of poisoning. What a batch's prompts open with is read once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from peft import PeftModel
from peft.helpers import disable_input_dtype_casting
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from farl_core.protocol.engine import Meter
from farl_models.batches import (
    CACHE,
    attention_for_any_shape,
    free_memory,
    last_logps,
    left_pad,
    shared_length,
)

T = TypeVar("T")
# A pass holds at most this many tokens with its padding, unless one sequence alone is longer.
_TOKENS_AT_ONCE = 4096
# A pass of its own pays only if it spares the others this many tokens.
_WORTH_SHARING = 128


@dataclass(frozen=True)
class Forward:
    """Runs batches of sequences whose first `opening` tokens are all alike."""

    model: PeftModel
    meter: Meter
    opening: int

    def last_logps(self, sequences: Sequence[list[int]], count: int) -> torch.Tensor:
        """The next token's distribution at the last positions: batch x count x vocabulary."""
        inputs: dict[str, Any] = left_pad(sequences, self.model.device)
        shared, layers = self.opening, DynamicCache(config=self.model.config).layers
        is_plain = all(type(layer) is DynamicLayer for layer in layers)
        if not is_plain or shared * (len(sequences) - 1) < _WORTH_SHARING:
            shared = 0
        with self._numerics(self.model), self._within_memory():
            if shared:
                inputs |= {name: inputs[name][:, shared:] for name in ("input_ids", "position_ids")}
                inputs[CACHE] = self._read_opening(sequences, len(layers))
            logps = last_logps(self.model, inputs, count)
        self.meter.count(read=shared + int(inputs["attention_mask"][:, shared:].sum()))
        return logps

    def _read_opening(self, sequences: Sequence[list[int]], depth: int) -> Cache:
        """A cache of the batch's first columns. Gradients flow through it."""
        opening = left_pad([sequences[0][: self.opening]], self.model.device)
        layers = [_RecordingLayer() for _ in range(depth)]
        self.model(**opening, **{CACHE: Cache(layers=layers)}, use_cache=True, logits_to_keep=1)
        paddings = [max(map(len, sequences)) - len(each) for each in sequences]

        def for_batch(states: torch.Tensor) -> torch.Tensor:
            rows = [pad(states, (0, 0, padding, 0))[:, :, : self.opening] for padding in paddings]
            return torch.cat(rows)

        return Cache(layers=[_OpeningLayer(*map(for_batch, each.take())) for each in layers])

    @contextmanager
    def _numerics(self, part: torch.nn.Module) -> Iterator[None]:
        # A bfloat16 model's adapter is kept in float32, and need not compute in it.
        mixed = next(self.model.parameters()).dtype == torch.bfloat16
        with (
            attention_for_any_shape(),
            torch.autocast(self.model.device.type, torch.bfloat16, enabled=mixed),
            disable_input_dtype_casting(part, active=mixed),
        ):
            yield

    @cached_property
    def _blocks(self) -> list[torch.nn.Module]:
        modules = self.model.modules()
        return [each for each in modules if isinstance(each, GradientCheckpointingLayer)]

    @contextmanager
    def _within_memory(self) -> Iterator[None]:
        """Blocks keep their activations until half of the free memory is gone. Later ones keep only
        their input, off the device, and run again in the backward pass, with the same result.

        transformers' own checkpointing is all or nothing, turns dropout on, and drops the cache.
        """
        reserve = free_memory(self.model.device) // 2

        def run(block: torch.nn.Module, forward: Callable[..., T], *args: Any, **kwargs: Any) -> T:
            if not torch.is_grad_enabled() or free_memory(self.model.device) > reserve:
                return forward(*args, **kwargs)
            replayable = self._numerics(block)(partial(forward, **kwargs))
            with torch.autograd.graph.save_on_cpu():
                output: T = checkpoint(replayable, *args, use_reentrant=False)
            return output

        with ExitStack() as undo:
            for block in self._blocks:
                undo.callback(setattr, block, "forward", block.forward)
                block.forward = partial(run, block, block.forward)
            yield


class _RecordingLayer(DynamicLayer):
    """Notes a pass's states and stays empty, so that its block can run again."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[torch.Tensor] | None = []

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        states = keys.contiguous(), values.contiguous()
        if self._seen is not None:
            self._seen += states
        return states

    def take(self) -> list[torch.Tensor]:
        """The states' graph refers to this layer, so to keep them would be a leak."""
        seen, self._seen = self._seen or [], None
        return seen


class _OpeningLayer(DynamicLayer):
    """Holds the opening's states and never more, so that its block can run again."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.cat([self.keys, keys], dim=-2), torch.cat([self.values, values], dim=-2)


def in_passes(rows: Iterable[T], length: Callable[[T], int]) -> Iterator[list[T]]:
    """Rows of like length together, so that one long prompt does not pad all the others."""
    batch: list[T] = []
    for row in sorted(rows, key=length):
        if batch and length(row) * (len(batch) + 1) > _TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(row)
    yield from filter(None, [batch])


def shared_opening(prompts: Iterable[list[int]]) -> int:
    """How many tokens they all begin with. Each keeps at least one of its own."""
    in_order = sorted(prompt[:-1] for prompt in prompts)
    return shared_length(in_order[0], in_order[-1])
