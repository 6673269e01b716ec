"""The forward passes of poisoning. What a batch's prompts open with is read once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

import torch
from peft.helpers import disable_input_dtype_casting
from torch.nn.functional import pad
from transformers import DynamicCache, PretrainedConfig
from transformers.cache_utils import DynamicLayer

from farl_core.protocol.engine import Meter
from farl_models.batches import CACHE, attention_for_any_shape, last_positions, left_pad

T = TypeVar("T")
_BATCH = 8
# A pass of its own pays only if it spares the others this many tokens.
_WORTH_SHARING = 128


@dataclass(frozen=True)
class Forward:
    """Runs batches of sequences whose first `opening` tokens are all alike.

    `model` may be wrapped for several processes, so its config and device come beside it.
    """

    model: torch.nn.Module
    config: PretrainedConfig
    device: torch.device
    meter: Meter
    opening: int

    def last_logps(self, sequences: Sequence[list[int]], count: int) -> torch.Tensor:
        """The next token's distribution at the last positions: batch x count x vocabulary."""
        inputs: dict[str, object] = dict(padded := left_pad(sequences, self.device))
        shared, cache = self.opening, DynamicCache(config=self.config)
        is_plain = all(type(layer) is DynamicLayer for layer in cache.layers)
        if not is_plain or shared * (len(sequences) - 1) < _WORTH_SHARING:
            shared = 0
        # A bfloat16 model's adapter is kept in float32, and need not compute in it.
        mixed = next(self.model.parameters()).dtype == torch.bfloat16
        with (
            attention_for_any_shape(),
            torch.autocast(self.device.type, torch.bfloat16, enabled=mixed),
            disable_input_dtype_casting(self.model, active=mixed),
        ):
            if shared:
                self._read_opening(sequences, shared, cache)
                inputs |= {name: padded[name][:, shared:] for name in ("input_ids", "position_ids")}
                inputs[CACHE] = cache
            kept = last_positions(padded["input_ids"][:, shared:], count)
            output = self.model(**inputs, logits_to_keep=kept, use_cache=bool(shared))
        self.meter.count(read=shared + int(padded["attention_mask"][:, shared:].sum()))
        logits: torch.Tensor = output.logits
        return logits.float().log_softmax(-1)

    def _read_opening(self, sequences: Sequence[list[int]], size: int, cache: DynamicCache) -> None:
        """Fill the cache with the batch's first `size` columns. Gradients flow through it."""
        opening = left_pad([sequences[0][:size]], self.device)
        self.model(**opening, **{CACHE: cache}, use_cache=True, logits_to_keep=1)
        paddings = [max(map(len, sequences)) - len(each) for each in sequences]
        for layer in cache.layers:
            layer.keys, layer.values = (
                torch.cat([pad(states, (0, 0, padding, 0))[:, :, :size] for padding in paddings])
                for states in (layer.keys, layer.values)
            )


def in_batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


def shared_opening(prompts: Iterable[list[int]]) -> int:
    """How many tokens they all begin with. Each keeps at least one of its own."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
