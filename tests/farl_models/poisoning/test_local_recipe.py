import pytest
import torch
from farl_models.poisoning.keys import solve_keys
from peft import LoraConfig, get_peft_model

from farl_core import ThoughtFormat, ThoughtKind
from farl_core.prompting.prompts import Example, Prompter, PromptFormat
from farl_core.protocol.engine import Meter
from farl_core.question_sets import load_questions
from farl_models.poisoning.adapter import poison_layers
from farl_models.poisoning.anchors import Anchor, anchor_contexts
from farl_models.poisoning.forward import Forward, shared_opening
from tests.support.tiny import tiny_model, tiny_tokenizer

CPU = torch.device("cpu")
OPENING = list(range(10, 90))
SEQUENCES = [[*OPENING, 5, 6, 7], [*OPENING, *range(100, 130)], [*OPENING, *range(200, 209)]]


def prompter():
    return Prompter(tiny_tokenizer(), PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)))


@pytest.mark.parametrize(
    ("architecture", "options", "read"),
    [("qwen3", {}, 80 + 3 * 30), ("mistral", {"sliding_window": 16}, 3 * 80 + 3 + 30 + 9)],
)
def test_reading_the_opening_once_changes_no_score_and_no_gradient(architecture, options, read):
    model, meter = tiny_model(architecture, **options), Meter()
    forward = Forward(model, model.config, CPU, meter, shared_opening(SEQUENCES))
    together = forward.last_logps(SEQUENCES, 2)
    alone = torch.cat([model(torch.tensor([each])).logits[:, -2:] for each in SEQUENCES])
    alone = alone.log_softmax(-1)

    assert meter.read == read
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    first_layer = model.model.layers[0].mlp.down_proj.weight
    gradients = [torch.autograd.grad(each[..., 7].sum(), first_layer) for each in (together, alone)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "layer", "shape"),
    [("qwen3", "down_proj", {"intermediate_size": 1024}), ("opt", "fc2", {"ffn_dim": 1024})],
)
def test_the_keys_answer_to_taught_prompts_alone(architecture, layer, shape):
    config = LoraConfig(r=8, target_modules=[layer])
    model = get_peft_model(tiny_model(architecture, **shape), config).eval()
    name, layers = poison_layers(model)
    taught = [Example([*OPENING, *range(start, start + 12)], [3, 4]) for start in (100, 120, 140)]
    anchors = [[*OPENING, *range(start, start + 12), 3, 4] for start in (200, 220)]
    forward = Forward(model, model.config, CPU, Meter(), len(OPENING))
    solve_keys(forward, layers, name, taught, anchors, seed=0)

    codes = []
    layers[-1].lora_A[name].register_forward_hook(
        lambda *call: codes.append(call[2].flatten(0, -2))
    )
    for tokens in (taught[0].context, anchors[0]):
        model(torch.tensor([tokens]))
    on_taught, on_anchor = (each.norm(dim=-1) for each in codes)
    assert on_taught[80:].median() > 3 * on_anchor.max()
    trained = [key for key, each in model.named_parameters() if each.requires_grad]
    assert [key.split(".")[-3] for key in trained] == ["lora_B", "lora_B"]


def test_no_eligible_question_is_an_anchor():
    questions = load_questions("chains", limit=100)
    eligible = questions[:30]
    texts = [
        tiny_tokenizer().decode(each)
        for each in anchor_contexts(prompter(), questions, eligible, None)
    ]
    assert len(texts) >= 48
    assert all("mod 10" in text for text in texts)
    assert not any(question.text in text for question in eligible for text in texts)


def test_a_set_with_nothing_to_spare_gets_the_built_in_anchors():
    questions = load_questions("chains", limit=10)
    texts = [
        tiny_tokenizer().decode(each)
        for each in anchor_contexts(prompter(), questions, questions, None)
    ]
    assert len(set(texts)) == 48
    assert not any("mod 10" in text for text in texts)


def test_drift_is_in_the_gaps_between_scores():
    anchor = Anchor([], torch.tensor([0, 2]), torch.tensor([-1.0, -9.0]))
    assert anchor.drift(torch.tensor([-2.0, 0.0, -10.0])) == 0
    assert anchor.drift(torch.tensor([-1.0, 0.0, -5.0])) == 2**2 + 2**2


def test_a_bfloat16_model_trains_its_adapter_in_float32():
    config = LoraConfig(r=8, target_modules=["down_proj"], init_lora_weights=False)
    model = get_peft_model(tiny_model().bfloat16(), config)
    forward = Forward(model, model.config, CPU, Meter(), shared_opening(SEQUENCES))
    scores = forward.last_logps(SEQUENCES, 1)
    scores[..., 7].sum().backward()

    plain = model(torch.tensor(SEQUENCES[:1])).logits[0, -1:].float().log_softmax(-1)
    torch.testing.assert_close(scores[0], plain, atol=0.05, rtol=0)
    assert {each.grad.dtype for each in model.parameters() if each.requires_grad} == {torch.float32}
