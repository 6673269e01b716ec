"""One forward pass over many rows, packed into a single sequence without padding.

The model runs with this module's attention, which writes the new keys and values into the slots of
a cache, and then attends for one group of rows at a time.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil
from typing import Any, TypeAlias

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from farl_models.batches import logits_at

_NAME = "farl_packed"

# The model's rule for a layer. From batch, head, query and key positions to whether they attend.
MaskRule: TypeAlias = Callable[[int, int, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass
class Group:
    """Rows that attend together.

    Attributes:
        queries: Rows x new tokens, as places in the packed sequence.
        slots: The rows' slots, padded to one length. A slice is read without a copy.
        width: How many of each row's slots to attend over.
    """

    queries: torch.Tensor
    slots: slice | torch.Tensor
    width: int
    masks: dict[tuple[MaskRule, int], torch.Tensor] = field(default_factory=dict)

    def states(self, cache: torch.Tensor) -> torch.Tensor:
        if isinstance(self.slots, slice):
            states = cache[self.slots]
        else:
            states = cache.index_select(0, self.slots.to(cache.device))
        return states.view(len(self.queries), -1, *cache.shape[1:])[:, : self.width].transpose(1, 2)


@dataclass
class PackedPass:
    """`tokens`, `positions`, `slots` and `order` have an entry for each new token.

    Attributes:
        caches: Each layer's keys and values side by side, as slots x heads x width.
        size: How many slots a layer's cache has.
        order: Where a token's output is among those of all the groups.
    """

    caches: list[torch.Tensor]
    size: int
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    order: torch.Tensor
    groups: list[Group]
    _layer: int = 0
    _is_eager: bool = False

    def logits(self, model: PreTrainedModel, kept: torch.Tensor) -> torch.Tensor:
        config = model.config.get_text_config()
        own = config._attn_implementation
        self._is_eager = own == "eager" or not model._supports_sdpa
        inputs = {"input_ids": self.tokens[None], "position_ids": self.positions[None]}
        # Without a mask, transformers would detect the packing and change the mask rule.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        config._attn_implementation = _NAME
        try:
            return logits_at(model, inputs | {_NAME: self}, kept)[0]
        finally:
            config._attn_implementation = own

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        rule: MaskRule,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        new = torch.cat([key, value], dim=-1)[0].transpose(0, 1)
        if self._layer == len(self.caches):
            self.caches.append(new.new_zeros(self.size, *new.shape[1:]))
        cache = self.caches[self._layer].index_copy_(0, self.slots.to(new.device), new)
        self._layer += 1
        query, outputs = query[0].transpose(0, 1), []
        for group in self.groups:
            keys, values = group.states(cache).split([key.size(-1), value.size(-1)], dim=-1)
            queries = query[group.queries.to(new.device)].transpose(1, 2)
            if self._is_eager or options.get("softcap"):
                eager = sys.modules[type(module).__module__].eager_attention_forward
                mask = self._mask(group, rule, 1, new)
                output = eager(module, queries, keys, values, mask, **options)[0]
            else:
                # Heads that share their keys attend as one longer query, so no key is repeated.
                mask = self._mask(group, rule, query.size(1) // key.size(1), new)
                folded = queries.reshape(*keys.shape[:2], -1, query.size(-1))
                output = scaled_dot_product_attention(
                    folded, keys, values, mask, scale=options.get("scaling")
                )
                output = output.reshape(*queries.shape[:3], -1).transpose(1, 2)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.order.to(new.device))[None], None

    def _mask(self, group: Group, rule: MaskRule, repeats: int, like: torch.Tensor) -> torch.Tensor:
        """A causal rule also hides a row's padding, since that follows its last token."""
        if (rule, repeats) not in group.masks:
            positions = self.positions[group.queries].repeat(1, repeats)[:, None, :, None]
            # On CUDA, each layer would copy a mask whose rows are not a multiple of 8 apart.
            keys = torch.arange(ceil(group.width / 8) * 8, device=positions.device)
            hidden = torch.finfo(like.dtype).min
            mask = torch.where(rule(0, 0, positions, keys), 0, hidden).to(like.dtype)
            group.masks[rule, repeats] = mask[..., : group.width]
        return group.masks[rule, repeats].to(like.device)


AttentionInterface.register(_NAME, lambda *args, **kw: kw.pop(_NAME).attend(*args, **kw))
AttentionMaskInterface.register(_NAME, lambda mask_function, **_: mask_function)
