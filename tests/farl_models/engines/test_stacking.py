"""Many adapters in one engine, against PEFT with one adapter at a time."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from farl_core import FarlError
from farl_core.protocol.engine import Continue, Score, ask
from farl_models.engines.hf import TransformersEngine
from farl_models.engines.stacking import AdapterStack, beneath_adapter
from farl_models.loading import check_vllm_applies
from tests.support.families import family_model
from tests.support.tiny import tiny_model, tiny_tokenizer

PROMPT = list(range(5, 30))
STACKABLE = [
    {"r": 4, "target_modules": ["down_proj"]},
    {"r": 4, "target_modules": ["down_proj"], "lora_alpha": 3},
    {"r": 8, "target_modules": "all-linear", "rank_pattern": {"q_proj": 2}, "use_rslora": True},
    {"r": 2, "target_modules": ["o_proj"], "layers_to_transform": [1]},
]
ALONE = [
    {"target_modules": ["down_proj"], "use_dora": True},
    {"target_modules": ["lm_head"]},
    {"target_modules": ["embed_tokens", "q_proj"]},
]


def save_adapters(model, folder, configs):
    for number, config in enumerate(configs):
        torch.manual_seed(number)
        adapted = get_peft_model(deepcopy(model), LoraConfig(init_lora_weights=False, **config))
        adapted.save_pretrained(folder / str(number), save_embedding_layers=False)
    return [folder / str(number) for number in range(len(configs))]


def check_against_peft(engine, base, adapters, own=None):
    requests = [Continue(PROMPT, 4, adapter=each) for each in adapters]
    requests += [Score(PROMPT, [3, 8], each) for each in adapters]
    replies, prompt = ask(engine, requests), torch.tensor([PROMPT])
    for adapter, written, scores in zip(adapters, replies, replies[len(adapters) :], strict=False):
        folder = adapter or own
        model = PeftModel.from_pretrained(deepcopy(base), folder) if folder else base
        expected = model(prompt).logits[0, -1].log_softmax(-1)[[3, 8]]
        assert scores == pytest.approx(expected.tolist(), abs=1e-4)
        tokens = model.generate(input_ids=prompt, max_new_tokens=4)[0, len(PROMPT) :]
        assert written.text == engine.tokenizer.decode(tokens).removesuffix("</s>")


# A recurrent model reads its scores in a pass of their own.
@pytest.mark.parametrize(("family", "steps"), [("qwen3", 4), ("qwen3_5_text", 5)])
def test_rows_under_different_adapters_share_a_batch(tmp_path, family, steps):
    model = family_model(family)
    adapters = [None, *save_adapters(model, tmp_path, STACKABLE)]
    engine = TransformersEngine(model, tiny_tokenizer())
    check_against_peft(engine, model, adapters)
    assert engine.meter.steps == steps


@pytest.mark.parametrize("beneath", [False, True])
def test_an_adapter_replaces_the_loaded_one_and_the_model_is_left_as_it_was(tmp_path, beneath):
    own, *adapters = save_adapters(tiny_model(), tmp_path, [STACKABLE[2], STACKABLE[0], *ALONE])
    model = PeftModel.from_pretrained(tiny_model(), own, is_trainable=True)

    def state():
        trained = [each.requires_grad for each in model.parameters()]
        return str(model), trained, model(torch.tensor([PROMPT])).logits.tolist()

    before = state()
    engine = TransformersEngine(beneath_adapter(model) if beneath else model, tiny_tokenizer())
    check_against_peft(engine, tiny_model(), [None, *adapters], None if beneath else own)
    assert state() == before


def test_adapters_on_experts_run_one_at_a_time(tmp_path):
    model = family_model("qwen2_moe")
    on_experts = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    shared = {"target_modules": ["shared_expert_gate"]}
    adapters = save_adapters(model, tmp_path, [on_experts, on_experts, shared])
    check_against_peft(TransformersEngine(model, tiny_tokenizer()), model, [*adapters, None])


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_an_adapter_that_vllm_would_apply_in_part_is_refused(tmp_path, module):
    configs = [STACKABLE[2], {"target_modules": [module, "q_proj"]}]
    whole, partial = save_adapters(tiny_model(), tmp_path, configs)
    check_vllm_applies(whole)
    with pytest.raises(FarlError, match=f"{module}.* which vLLM would leave out"):
        check_vllm_applies(partial)


def test_a_running_adapter_is_kept_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr("farl_models.engines.stacking._MOST_RANK", 8)
    narrow, wide = save_adapters(tiny_model(), tmp_path, [STACKABLE[0], STACKABLE[2]])
    stack = AdapterStack(tiny_model())
    assert {*stack.choose([], [narrow, wide])} == {narrow, wide}
    assert {*stack.choose([wide, narrow], [None])} == {narrow, wide, None}


def test_adapters_beyond_the_bound_wait_their_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("farl_models.engines.stacking._MOST_RANK", 8)
    model = tiny_model()
    adapters = save_adapters(model, tmp_path, STACKABLE[:1] * 5)
    engine = TransformersEngine(model, tiny_tokenizer())
    ask(engine, [Continue(PROMPT, 4, adapter=each) for each in adapters])
    assert engine.meter.steps == 3 * 4
    check_against_peft(engine, tiny_model(), adapters)
