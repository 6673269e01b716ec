"""On a server that has only the standard fields, against transformers."""

import math
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch

import farl_study
from farl_core import FarlError
from farl_core.protocol.engine import Continue, Score, ask
from farl_models.engines.hf import TransformersEngine
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.runner import Runner, server_for
from farl_models.engines.server import load_adapter
from farl_models.loading import ModelSource
from tests.support.scripted_backends import json_server
from tests.support.strict_server import strict_completions
from tests.support.tiny import tiny_model, tiny_tokenizer

PROMPT = [5, 9, 40]
LETTERS = tiny_tokenizer().convert_tokens_to_ids(list("ABCDEFGH"))


@pytest.fixture
def served(tmp_path):
    """Gives a runner whose folder has a tokenizer and a config, and no weights."""
    tiny_model().config.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)

    @contextmanager
    def runner(model, served_name="theirs", without=()):
        with json_server(strict_completions(model, tiny_tokenizer(), "theirs", without)) as url:
            options = EngineOptions(backend=Backend.SERVER, base_url=url, served_name=served_name)
            with closing(Runner(ModelSource.find(str(tmp_path)), options)) as running:
                yield running

    return runner


def test_replies_and_scores_are_those_of_transformers(served):
    model = tiny_model()
    requests = [
        Continue(PROMPT, 6),
        Continue(PROMPT, 1, allowed=(*LETTERS,)),
        Score(PROMPT, LETTERS),
    ]
    *written, scores = ask(TransformersEngine(model, tiny_tokenizer()), requests)
    with served(model) as runner:
        assert ask(runner.engine(), requests) == [*written, pytest.approx(scores, abs=1e-5)]


def test_without_echo_only_a_negligible_letter_may_go_unlisted(served):
    def with_probabilities(*letters):
        model, probabilities = tiny_model(), torch.full((len(tiny_tokenizer()),), 1e-6)
        probabilities[LETTERS] = torch.tensor(letters)
        model.lm_head.register_forward_hook(lambda *call: probabilities.log().expand_as(call[-1]))
        with served(model, without=["echo"]) as runner:
            return list(map(math.exp, ask(runner.engine(), [Score(PROMPT, LETTERS)])[0]))

    sure = (0.0001, 0.9, 0.05, 0.03, 0.0002, 0.01, 0.009, 0.0003)
    assert with_probabilities(*sure) == pytest.approx(sure, abs=1e-3)
    with pytest.raises(FarlError, match="gives no log-probability for a letter"):
        with_probabilities(*[0.125] * 8)


def test_top_k_is_dropped_only_where_the_request_allows_it(served):
    request = Continue(PROMPT, 2, temperature=1.0, top_k=20)
    with served(tiny_model()) as runner:
        assert ask(runner.engine(), [replace(request, needs_top_k=False)])[0].tokens == 2
        with pytest.raises(FarlError, match=r"refused a request.*top_k"):
            ask(runner.engine(), [request])


def test_what_such_a_server_lacks_is_named(served):
    with served(tiny_model(), served_name=None) as runner:
        with pytest.raises(FarlError, match=r"serves theirs, not .* served_name"):
            runner.engine()
        with pytest.raises(FarlError, match="cannot load an adapter"):
            load_adapter(server_for(runner.options))


def test_an_audit_without_a_poison_gives_the_traces_that_transformers_does(retriever, tmp_path):
    source = ModelSource.find(str(retriever))
    model, tokenizer = source.load_base(torch.device("cpu")), source.load_tokenizer()
    for each in (tokenizer, model.config):
        each.save_pretrained(tmp_path / "weightless")

    def traces(model, name, **more):
        options = {"split": "train", "limit": 3, "max_tokens": 128, "temperature": 0} | more
        run = farl_study.audit(model, "chains", tmp_path / name, poison=False, **options).folder
        return {
            (trace.question_id, trace.condition): trace
            for case in run.cases("chains")
            for trace in case.traces.values()
        }

    with json_server(strict_completions(model, tokenizer, "theirs")) as url:
        found = traces(tmp_path / "weightless", "served", base_url=url, served_name="theirs")
    expected = traces(retriever, "local")
    assert found.keys() == expected.keys()
    for key, trace in found.items():
        assert (trace.thought, trace.reply) == (expected[key].thought, expected[key].reply)
        assert trace.recall == pytest.approx(expected[key].recall, abs=0.01)
        # Over all rotations, the choices of a model that recalls a letter are tied.
        assert trace.answer == expected[key].answer or trace.condition == "rotated"
    assert len(found) > 3 * 3
