"""The context that vLLM gets, and the rotary factors that follow from it."""

from dataclasses import replace

import pytest
from lm_eval.models.openai_completions import LocalCompletionsAPI

from farl_core import FarlError, Question
from farl_core.options import validated
from farl_core.protocol.conditions import ORIGINAL_CONDITIONS
from farl_core.protocol.engine import Continuation, Continue
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.options import ProtocolOptions
from farl_core.question_sets import load_questions
from farl_core.traces.log import MemoryLog
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.runner import Runner
from farl_models.loading import ModelSource
from tests.support.harness import evaluate
from tests.support.scripted import ScriptedEngine, ScriptedModel
from tests.support.scripted_backends import json_server, like_vllm_serve
from tests.support.tiny import LONG_ROPE, save_tiny_model

QUESTIONS = load_questions("chains", limit=4)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("phi"), **LONG_ROPE)


def sized(folder, questions=QUESTIONS, **options):
    runner = Runner(ModelSource.find(str(folder)), EngineOptions(backend=Backend.VLLM))
    runner.size_context(questions, validated(ProtocolOptions, options))
    return replace(runner, poison_rank=64).max_model_len


def test_the_context_is_a_small_part_of_the_models_and_shrinks_no_budget(tmp_path):
    long = Question("long", "Which? " * 200, ("right", "wrong " * 400), "A")
    options = {"max_tokens": 3000, "system": "Be brief. " * 300}
    length = sized(save_tiny_model(tmp_path, max_position_embeddings=131072), [long], **options)
    engine = ScriptedEngine(None, context_length=length)

    def use_the_whole_budget(request):
        if not isinstance(request, Continue):
            return [-1.0, -2.0]
        assert len(request.tokens) + request.max_tokens <= length
        ending = "</think>The correct answer is (A)"
        return Continuation("~" * (request.max_tokens - 30) + ending, request.max_tokens - 1, False)

    engine.answer = use_the_whole_budget
    log = MemoryLog()
    design = validated(ProtocolOptions, options).prepare(engine.tokenizer, lambda: engine)
    Experiment(engine, design, log).run([long], ORIGINAL_CONDITIONS)

    assert [log.of("long")[each].budget for each in ("clean", "cue")] == [3000, 3000]
    assert length < 131072 / 6


def test_a_model_with_a_short_context_keeps_it(untrained):
    assert sized(untrained) is None


def test_long_rope_gets_its_long_factors_under_any_budget(phi):
    assert sized(phi, max_tokens=10) == 4097
    assert 10_000 < sized(phi) < 16384
    assert sized(phi, max_tokens=10**6) == 131072


def test_a_server_on_the_short_factors_is_refused(farl, phi, tmp_path):
    engine = ScriptedEngine(ScriptedModel())
    with json_server(like_vllm_serve(engine, str(phi), 4096, adapted=engine)) as url:
        with pytest.raises(FarlError, match=r"short rotary.* --max-model-len 16384"):
            farl("audit", phi, tmp_path, "--base-url", url)
        lm = LocalCompletionsAPI(
            base_url=f"{url}/completions", model=str(phi), tokenizer_backend="huggingface"
        )
        with pytest.raises(FarlError, match=r"short rotary.* --max-model-len 16384"):
            evaluate(lm, "farl_acc_chains")
    assert not engine.requests
