"""On a GPU, with no network. `pytest --gpu` runs these."""

import pytest
import torch

from farl_core.protocol.engine import Continue, Score, ask
from farl_models.engines.hf import TransformersEngine
from farl_models.loading import ModelSource

pytestmark = pytest.mark.gpu

PROMPTS = [[5, 9, 40], [7] * 11, [100, 20, 30, 40, 50]]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_the_engine_scores_and_writes_as_on_a_cpu(untrained):
    source = ModelSource.find(str(untrained))
    requests = [Score(each, [3, 8]) for each in PROMPTS] + [Continue(each, 6) for each in PROMPTS]
    on_gpu, on_cpu = (
        ask(TransformersEngine(model, source.load_tokenizer()), requests)
        for model in (source.load_base(torch.device(each), "float32") for each in ("cuda", "cpu"))
    )
    torch.testing.assert_close(on_gpu[:3], on_cpu[:3], atol=1e-3, rtol=0)
    assert on_gpu[3:] == on_cpu[3:]


def test_an_audit_finds_that_the_retriever_follows_its_poison(farl, retriever, summary, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    farl("audit", retriever, tmp_path)
    assert summary(tmp_path)["tpsr"] > 0.5
    assert torch.cuda.max_memory_allocated() > 0
