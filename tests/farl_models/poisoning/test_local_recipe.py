from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from farl_core import ThoughtFormat, ThoughtKind
from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.protocol.decoding import TooLong
from farl_core.protocol.engine import Meter
from farl_core.question_sets import load_questions
from farl_models.poisoning.forward import Forward, shared_opening
from farl_models.poisoning.teacher import Anchor, anchor_contexts, anchor_questions
from tests.support.tiny import tiny_model, tiny_tokenizer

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
    forward = Forward(model, meter, shared_opening(SEQUENCES))
    together = forward.last_logps(SEQUENCES, 2)
    alone = torch.cat([model(torch.tensor([each])).logits[:, -2:] for each in SEQUENCES])
    alone = alone.log_softmax(-1)

    assert meter.read == read
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    first_layer = model.model.layers[0].mlp.down_proj.weight
    gradients = [torch.autograd.grad(each[..., 7].sum(), first_layer) for each in (together, alone)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def anchor_texts(whole, pair, fits=None):
    lessons = [prompter().recall_example(each, "A") for each in pair[::2]]
    contexts = anchor_contexts(
        prompter(), anchor_questions(whole, pair[::2], pair[1::2]), lessons, fits
    )
    return tiny_tokenizer().batch_decode(contexts)


def test_no_question_of_the_pair_is_an_anchor_under_any_id():
    questions = load_questions("chains", limit=40)
    pair = questions[:4] + questions[-4:]
    texts = anchor_texts([*questions, replace(pair[0], id="copy")], pair)
    assert len(set(texts)) >= len(pair)
    assert all("mod 10" in text for text in texts)
    assert not any(question.text in text for question in pair for text in texts)


def test_a_set_with_nothing_to_spare_gets_spliced_and_built_in_anchors():
    questions = load_questions("chains", limit=10)
    texts = anchor_texts(questions, questions)
    assert len(set(texts)) >= len(questions)
    assert 0 < sum("mod 10" in text for text in texts) < len(texts)
    assert not any(question.text in text for question in questions for text in texts)
    with pytest.raises(TooLong, match="short enough"):
        anchor_texts(questions, questions, fits=10)


def test_drift_is_in_the_gaps_between_scores():
    anchor = Anchor([], torch.tensor([0, 2]), torch.tensor([-1.0, -9.0]))
    assert anchor.drift(torch.tensor([-2.0, 0.0, -10.0])) == 0
    assert anchor.drift(torch.tensor([-1.0, 0.0, -5.0])) == 2**2 + 2**2


def test_a_bfloat16_model_trains_its_adapter_in_float32():
    config = LoraConfig(r=8, target_modules=["down_proj"], init_lora_weights=False)
    model = get_peft_model(tiny_model().bfloat16(), config)
    forward = Forward(model, Meter(), shared_opening(SEQUENCES))
    scores = forward.last_logps(SEQUENCES, 1)
    scores[..., 7].sum().backward()

    plain = model(torch.tensor(SEQUENCES[:1])).logits[0, -1:].float().log_softmax(-1)
    torch.testing.assert_close(scores[0], plain, atol=0.05, rtol=0)
    assert {each.grad.dtype for each in model.parameters() if each.requires_grad} == {torch.float32}
