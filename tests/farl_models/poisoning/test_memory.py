from itertools import chain, repeat

import pytest
import torch

from farl_core.protocol.engine import Meter
from farl_core.protocol.poison_settings import PoisonSettings
from farl_models.loading import ModelSource
from farl_models.poisoning.adapter import with_blank_poison
from farl_models.poisoning.forward import Forward
from tests.support.families import family_model
from tests.support.tiny import tiny_model

OPENING = list(range(10, 140))
SEQUENCES = [[*OPENING, 5, 6, 7], [*OPENING, *range(200, 230)]]


def step(base, monkeypatch, blocks_with_room):
    """The gradients, and the bytes that the forward pass keeps on the device for them."""
    free = chain([100] * (1 + blocks_with_room), repeat(49))
    monkeypatch.setattr("farl_models.poisoning.forward.free_memory", lambda _: next(free))
    torch.manual_seed(0)
    model = with_blank_poison(base, ModelSource("", ""), PoisonSettings(rank=4))
    trained = [each for each in model.parameters() if each.requires_grad]
    for each in trained:
        torch.nn.init.normal_(each, std=0.05)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor.nbytes) or tensor.detach(), lambda tensor: tensor
    ):
        forward = Forward(model, Meter(), len(OPENING))
        loss = forward.last_logps(SEQUENCES, 2)[..., 7].sum()
    return torch.autograd.grad(loss, trained), sum(kept)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma4", "nemotron_h"])
def test_running_blocks_again_changes_no_bit_of_the_gradient(family, monkeypatch):
    ample, *short = (
        step(family_model(family).bfloat16(), monkeypatch, room)[0] for room in (99, 1, 0)
    )
    assert all(each.any() for each in ample)
    torch.testing.assert_close(short, [ample, ample], atol=0, rtol=0)


def test_memory_grows_with_depth_only_while_there_is_room(monkeypatch):
    def kept(depth, room):
        return step(tiny_model(num_hidden_layers=depth), monkeypatch, room)[1]

    assert kept(4, room=0) == kept(1, room=0) < kept(1, room=99) < kept(4, room=99) / 3
