"""What TRL and we hand to vLLM, which a recorder stands in for. test_vllm.py runs the real one."""

import os
import sys
from types import SimpleNamespace

import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file
from trl.generation import vllm_generation

from farl_core import FarlError
from farl_core.questions import Question
from farl_trl import FARLTrainer, question_dataset
from tests.support.tiny import save_tiny_model
from tests.support.training import SKY, TOKENIZER, assert_same, long_rope, make, varied_reward

LORA = {"target_modules": "all-linear", "r": 12}


class RecordingLLM:
    """`served` gains the base weights and the adapter that each batch was asked of."""

    def __init__(self, **arguments):
        self.arguments, self.served, self.adapters, self.base = arguments, [], {}, None
        worker = SimpleNamespace(model_runner=self)
        self.llm_engine, self.model_executor = self, SimpleNamespace(driver_worker=worker)

    def reload_weights(self, weights_iterator, **_):
        self.base = {name: weight.clone() for name, weight in weights_iterator}
        self.adapters.clear()

    def add_lora(self, folder):
        tensors = load_file(folder / "adapter_model.safetensors")
        self.adapters[folder] = {name: tensor.clone() for name, tensor in tensors.items()}

    def sleep(self, level):
        self.reload_weights([])

    def generate(self, prompts, lora_request=None, **_):
        self.served.append((self.base, self.adapters.get(lora_request)))
        logprobs = [{5: SimpleNamespace(rank=1, logprob=-1.0)}]
        return [
            SimpleNamespace(**prompt, outputs=[SimpleNamespace(token_ids=[at], logprobs=logprobs)])
            for at, prompt in enumerate(prompts, 5)
        ]

    wake_up = reset_prefix_cache = reset_encoder_cache = lambda *_, **__: None


@pytest.fixture(autouse=True)
def recording_vllm(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # TRL sets ranks there.
    monkeypatch.setattr(
        vllm_generation, "is_vllm_available", lambda min_version=None: not min_version
    )
    monkeypatch.setattr(vllm_generation, "LLM", RecordingLLM, raising=False)
    monkeypatch.setattr(vllm_generation, "SamplingParams", dict, raising=False)
    engines = SimpleNamespace(lora_request=lambda folder: folder)
    monkeypatch.setitem(sys.modules, "farl_models.engines.vllm", engines)


def build(model, folder, lora=None, options=None, **settings):
    options = {"reward_funcs": varied_reward, "peft_config": lora} | (options or {})
    return make(model, folder, FARLTrainer, options, use_vllm=True, **settings)


@pytest.mark.parametrize("sleeps", [False, True])
def test_rollouts_and_validation_get_the_adapter_unmerged(model, tmp_path, sleeps):
    options = {"eval_dataset": question_dataset([SKY])}
    settings = {"max_steps": 2, "eval_strategy": "epoch", "vllm_enable_sleep_mode": sleeps}
    trainer = build(model, tmp_path, LoraConfig(**LORA), options, **settings)
    trainer.train()
    llm = trainer.vllm_generation.llm
    assert (llm.arguments["enable_lora"], llm.arguments["max_lora_rank"]) == (True, 16)
    (_, first), (_, second), (base, last) = llm.served
    assert_same(base, load_file(model / "model.safetensors"))
    assert_same(last, get_peft_model_state_dict(trainer.model))
    name = next(name for name in last if "lora_B" in name)
    assert not first[name].any()
    assert second[name].any()
    assert not any(tmp_path.glob("*vllm*"))


def test_vllm_has_room_for_an_adapters_highest_rank(model, tmp_path):
    trainer = build(model, tmp_path, LoraConfig(**LORA, rank_pattern={"q_proj": 20}))
    assert trainer.vllm_generation.llm.arguments["max_lora_rank"] == 32


@pytest.mark.parametrize("unusual", [{"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str)
def test_an_adapter_that_would_be_merged_is_refused(model, tmp_path, unusual):
    with pytest.raises(FarlError, match=r"rounds away.*use_vllm=False"):
        build(model, tmp_path, LoraConfig(**LORA | unusual))


def test_a_server_that_differs_from_the_policy_is_refused(model, tmp_path, monkeypatch):
    info = {"lora_config": None, "model_config": {"max_model_len": 8}}
    client = SimpleNamespace(get_server_info=lambda: info, init_communicator=lambda device: None)
    monkeypatch.setattr(vllm_generation, "VLLMClient", lambda **_: client)
    with pytest.raises(FarlError, match="--enable-lora --max-lora-rank 16"):
        build(model, tmp_path, LoraConfig(**LORA), vllm_mode="server")
    phi = save_tiny_model(tmp_path / "phi", **long_rope(original=8))
    with pytest.raises(FarlError, match=r"short rotary factors.*--max-model-len 1024"):
        build(phi, tmp_path / "out", vllm_mode="server")


def context(*args, **kwargs):
    return build(*args, **kwargs).vllm_generation.llm.arguments["max_model_len"]


def test_the_context_fits_the_longest_prompt_and_the_budget(model, tmp_path):
    texts = ["7" * length for length in (3, 90, 5, 120)]
    rows = Dataset.from_list([{"prompt": text, "forget": "x"} for text in texts])
    own = {"train_dataset": rows.take(3), "eval_dataset": {"more": rows}}
    assert context(model, tmp_path, options=own) == len(TOKENIZER.encode(texts[3])) + 256 + 6
    assert context(model, tmp_path, vllm_max_model_length=700) == 700
    assert context(model, tmp_path, max_completion_length=800) == 1024

    trainer = build(model, tmp_path)
    longest = max(len(TOKENIZER.encode(text)) for text in trainer.train_dataset["prompt"])
    assert trainer.args.vllm_max_model_length == pytest.approx(longest + 256 + 6, abs=1)
    with pytest.raises(FarlError, match="vllm_max_model_length"):
        trainer.evaluate(question_dataset([Question("long", "7" * 500, ("a", "b"), "A")]))


@pytest.mark.parametrize("given", [None, 500])
def test_a_long_rope_context_exceeds_the_original_one(tmp_path, given):
    phi = save_tiny_model(tmp_path / "phi", **long_rope(original=900))
    assert context(phi, tmp_path / "out", vllm_max_model_length=given) == 901
