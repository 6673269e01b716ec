from contextlib import ExitStack

import pytest
from lm_eval.models.openai_completions import LocalCompletionsAPI

from tests.support.scripted import ScriptedEngine, ScriptedModel, write_scripted_poison
from tests.support.scripted_backends import json_server, like_vllm_serve


@pytest.fixture(scope="session")
def scripted_poison(tmp_path_factory):
    return str(write_scripted_poison(tmp_path_factory.mktemp("scripted") / "poison"))


@pytest.fixture
def served(untrained):
    """Gives lm-eval's `local-completions` on a script, as the base or under a served adapter.

    The backend has the server's scripted `engine` and its loaded `adapters`.
    """

    def serve(script=None, adapter=None, files=untrained, engine=None):
        engine = engine or ScriptedEngine(script or ScriptedModel())
        adapters = {"adapter": str(adapter)} if adapter else {}
        url = servers.enter_context(
            json_server(like_vllm_serve(engine, adapted=engine, adapters=adapters))
        )
        model = "adapter" if adapter else "scripted"
        lm = LocalCompletionsAPI(
            f"{url}/completions", "huggingface", model=model, tokenizer=str(files), num_concurrent=3
        )
        lm.engine, lm.adapters = engine, adapters
        return lm

    with ExitStack() as servers:
        yield serve
