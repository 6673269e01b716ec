"""What every forward pass shares."""

import torch

from farl_core.protocol.engine import Continue, Score, ask
from farl_models.engines.hf import TransformersEngine
from tests.support.tiny import tiny_model, tiny_tokenizer


def test_generating_and_scoring_never_use_cudnns_attention():
    model, allowed = tiny_model().eval(), set()
    model.model.layers[0].register_forward_pre_hook(
        lambda *_: allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
    )
    ask(TransformersEngine(model, tiny_tokenizer(), 2), [Continue([5, 9], 3), Score([7], [8, 9])])
    assert allowed == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
