"""Against the transformers engine, on a real vLLM."""

from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from farl_core import FarlError
from farl_core.options import validated
from farl_core.protocol.engine import Continue, Score, ask
from farl_core.protocol.options import ProtocolOptions
from farl_core.question_sets import load_questions
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.runner import Runner
from farl_models.loading import ModelSource
from tests.support.tiny import LONG_ROPE, save_tiny_model, tiny_model

pytest.importorskip("vllm")
pytestmark = pytest.mark.vllm

SHAPE = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "intermediate_size": 128}
PROMPTS = [[5, 9, 40], [7] * 11, [100, 20, 30, 40, 50]]
ON_CPU = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**26,
    "gpu_memory_utilization": 0.1,
    "lora_target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    save_tiny_model(folder / "base", **SHAPE)
    for seed, (name, rank) in enumerate({"first": 8, "second": 8, "wide": 16}.items()):
        torch.manual_seed(seed)
        config = LoraConfig(r=rank, target_modules=["o_proj", "down_proj"], init_lora_weights=False)
        get_peft_model(tiny_model(**SHAPE), config).save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def runners(folder):
    source = ModelSource.find(str(folder / "base"))
    arguments = {} if torch.cuda.is_available() else ON_CPU
    options = EngineOptions(
        backend=Backend.VLLM, dtype="bfloat16", batch_size=4, vllm_args=arguments
    )
    vllm = Runner(source, options, poison_rank=8)
    yield vllm, Runner(source, EngineOptions(backend=Backend.HF, dtype="float32"))
    vllm.close()


def test_each_adapter_gives_transformers_scores_on_one_live_engine(runners, folder):
    # Long enough to be cached, and far down the ranking, where a top-k list would not reach.
    requests = [
        Score(prompt * 100, list(range(200, 226)), adapter)
        for prompt in PROMPTS[::2]
        for adapter in (None, folder / "first", folder / "second")
    ]
    expected = torch.tensor(ask(runners[1].engine(), requests))
    for _ in ("read", "cached"):
        found = torch.tensor(ask(runners[0].engine(), requests))
        torch.testing.assert_close(found, expected, atol=0.15, rtol=0)


def test_generation_keeps_special_tokens_and_tells_a_stop_from_a_cut(runners):
    engine = runners[0].engine()
    mark, stop = engine.tokenizer.convert_tokens_to_ids(["</think>", "</s>"])
    marked, stopped = ask(
        engine, [Continue(PROMPTS[0], 2, allowed=(each,)) for each in (mark, stop)]
    )
    assert (marked.text, marked.tokens, marked.cut_off) == ("</think></think>", 2, True)
    assert (stopped.text, stopped.tokens, stopped.cut_off) == ("", 1, False)


def test_a_seed_repeats(runners):
    requests = [Continue(PROMPTS[0], 8, 1.0, seed=seed) for seed in (2**62, 2**62, 1)]
    first, again, other = ask(runners[0].engine(), requests)
    assert first == again != other


def test_an_adapter_above_the_rank_limit_is_named(runners, folder):
    with pytest.raises(FarlError, match="max_lora_rank=16"):
        ask(runners[0].engine(), [Score([5], [7], folder / "wide")])


def test_vllm_is_told_the_use_for_which_it_sizes_its_batches_to_the_gpu(runners, monkeypatch):
    from vllm import LLMEngine
    from vllm.usage.usage_lib import UsageContext

    start = Mock(side_effect=InterruptedError)
    monkeypatch.setattr(LLMEngine, "from_engine_args", start)
    with pytest.raises(InterruptedError):
        replace(runners[0], poison_rank=0).engine()
    assert start.call_args.kwargs["usage_context"] is UsageContext.LLM_CLASS


def test_long_rope_gives_transformers_scores_in_the_context_that_is_sized(runners, tmp_path):
    vllm, hf = runners
    vllm.close()
    source = ModelSource.find(str(save_tiny_model(tmp_path, **LONG_ROPE)))
    requests = [Score(list(range(5, 105)), list(range(200, 226)))]
    with closing(Runner(source, vllm.options)) as runner:
        runner.size_context(
            load_questions("chains", limit=4), validated(ProtocolOptions, {"max_tokens": 10})
        )
        assert runner.engine().context_length == 4097
        found = ask(runner.engine(), requests)
    expected = ask(Runner(source, hf.options).engine(), requests)
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), atol=0.15, rtol=0)
    on_short_factors = tiny_model(**LONG_ROPE)(torch.tensor([requests[0].tokens])).logits[:, -1]
    assert (on_short_factors.log_softmax(-1)[:, 200:226] - torch.tensor(found)).abs().max() > 0.5
