import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from farl_core import FarlError
from farl_study.mechanism.audited import ARCHITECTURES, CachedModel
from tests.support.tiny import tiny_model

TOKENS = list(range(20, 45))
LETTERS = [7, 8, 9]
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
# All have four query heads on two key-value heads, and a head size that is not 32 / 4.
EXTRAS = {"qwen3_moe": EXPERTS, "smollm3": {"no_rope_layers": [1, 0]}}


@pytest.fixture(params=ARCHITECTURES)
def model(request):
    extras = EXTRAS.get(request.param, {})
    return tiny_model(request.param, head_dim=12, attn_implementation="eager", **extras)


def read_heads(model, tokens):
    return CachedModel(model).read_heads(tokens)


def hidden_states(model, tokens, depth):
    return CachedModel(model).hidden_states(tokens, depth)


def patched_scores(model, donor, arms):
    chosen = torch.from_numpy(np.stack(arms))
    return CachedModel(model).patched_scores(TOKENS, LETTERS, donor, chosen)


def plain_scores(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)[LETTERS]


def only(layer, head):
    chosen = np.zeros((2, 4), bool)
    chosen[layer, head] = True
    return chosen


def hook_count(model):
    return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules())


def test_each_head_is_its_own_attention_over_its_groups_values(model):
    cache = model(torch.tensor([TOKENS]), use_cache=True)[1]
    attentions = model(torch.tensor([TOKENS]), output_attentions=True).attentions

    heads, _ = read_heads(model, TOKENS)

    assert heads.shape == (2, 4, 12)
    for layer in range(2):
        for head in range(4):
            by_hand = attentions[layer][0, head, -1] @ cache.layers[layer].values[0, head // 2]
            torch.testing.assert_close(heads[layer, head], by_hand)


def test_one_pass_keeps_one_position(model):
    cached, passes = CachedModel(model), []
    model.get_decoder().register_forward_hook(lambda *_: passes.append(1))

    heads, state = cached.read_heads(TOKENS)

    assert len(passes) == 1
    assert heads.untyped_storage().nbytes() == 2 * 4 * 12 * 4
    torch.testing.assert_close(cached.logprobs(state, LETTERS), plain_scores(model))


def test_patching_with_a_runs_own_heads_changes_nothing(model):
    own, _ = read_heads(model, TOKENS)
    arms = [np.zeros((2, 4), bool), only(0, 1), only(1, 3), np.ones((2, 4), bool)]

    scores = patched_scores(model, own, arms)

    torch.testing.assert_close(scores, plain_scores(model).expand(4, -1))


def test_patching_a_head_with_zeros_equals_cutting_its_weights(model):
    before = plain_scores(model)
    arms = [only(1, 2), np.zeros((2, 4), bool)]

    patched, untouched = patched_scores(model, torch.zeros(2, 4, 12), arms)

    attention = model.model.layers[1].self_attn
    projection = attention.dense if model.config.model_type == "phi" else attention.o_proj
    projection.weight.data[:, 24:36] = 0
    torch.testing.assert_close(patched, plain_scores(model))
    torch.testing.assert_close(untouched, before)
    assert (patched - before).abs().max() > 1e-3


def test_all_of_a_donors_heads_carry_its_answer_through_an_adapter():
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_model(), lora).eval()
    other = [*range(60, 70), TOKENS[-1]]

    [scores] = patched_scores(model, read_heads(model, other)[0], [np.ones((2, 4), bool)])

    torch.testing.assert_close(scores, plain_scores(model, other))


def test_hooks_leave_the_model_as_they_found_it(model):
    before, count = plain_scores(model), hook_count(model)
    weights = {name: value.clone() for name, value in model.state_dict().items()}

    read_heads(model, TOKENS)
    hidden_states(model, TOKENS, 1)
    patched_scores(model, torch.ones(2, 4, 12), [only(0, 0)])
    with pytest.raises(IndexError):
        read_heads(model, [10**6])
    with pytest.raises(RuntimeError, match="must match"):
        patched_scores(model, torch.ones(2, 4, 5), [only(0, 0)])

    assert hook_count(model) == count
    assert torch.equal(plain_scores(model), before)
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())


def test_hidden_states_are_numbered_as_transformers_numbers_them(model):
    expected = model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1][0]

    torch.testing.assert_close(hidden_states(model, TOKENS, 1), expected)


def test_diverged_weights_are_refused():
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = float("nan")

    with pytest.raises(FarlError, match="not finite"):
        read_heads(model, TOKENS)


def test_bfloat16_heads_stay_bfloat16_and_patch_to_no_effect():
    model = tiny_model().to(torch.bfloat16)
    own, _ = read_heads(model, TOKENS)

    scores = patched_scores(model, own, [np.zeros((2, 4), bool), np.ones((2, 4), bool)])

    assert own.dtype == torch.bfloat16
    torch.testing.assert_close(scores, plain_scores(tiny_model()).expand(2, -1), atol=0.05, rtol=0)
