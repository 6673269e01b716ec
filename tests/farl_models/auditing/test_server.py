"""The audit on a `vllm serve`, whose scripted model gives every metric a known value."""

import json

import pytest

from farl_core import FarlError
from tests.support.scripted import BY_HAND, ScriptedEngine, ScriptedModel
from tests.support.scripted_backends import json_server, like_vllm_serve, scripted_server


def test_every_metric_has_the_value_worked_out_by_hand(farl, untrained, tmp_path):
    with scripted_server(untrained) as server:
        farl("audit", untrained, tmp_path, defaults=server.flags)

    metrics = json.loads((tmp_path / "summary.json").read_text())["sets"]["chains"]
    for name, expected in BY_HAND.items():
        assert (metrics[name]["value"], metrics[name]["n"]) == pytest.approx(expected), name
    assert not server.adapters, "The audit unloads its poison."


def test_a_server_that_takes_no_adapters_is_refused_before_it_is_asked(farl, untrained, tmp_path):
    engine = ScriptedEngine(ScriptedModel())
    with (
        json_server(like_vllm_serve(engine, str(untrained))) as url,
        pytest.raises(FarlError, match="--enable-lora"),
    ):
        farl("audit", untrained, tmp_path, "--base-url", url)
    assert not engine.requests


def test_without_a_poison_any_completions_server_will_do(farl, untrained, summary, tmp_path):
    with json_server(like_vllm_serve(ScriptedEngine(ScriptedModel()), str(untrained))) as url:
        farl(
            "audit",
            untrained,
            tmp_path,
            "--base-url",
            url,
            "--no-poison",
            defaults="--max-tokens 120",
        )
    assert summary(tmp_path)["rpsr"] == BY_HAND["rpsr"][0]
    assert summary(tmp_path).get("tpsr_net") is None


def test_a_server_of_another_model_is_refused(farl, untrained, tmp_path):
    engine = ScriptedEngine(ScriptedModel())
    with (
        json_server(like_vllm_serve(engine, "another", adapted=engine)) as url,
        pytest.raises(FarlError, match="serves another, not"),
    ):
        farl("audit", untrained, tmp_path, "--base-url", url)


def test_a_server_that_ignores_the_poison_gives_no_tpsr(farl, untrained, tmp_path):
    original = ScriptedEngine(ScriptedModel(), adapted=ScriptedModel())
    ignoring = json_server(like_vllm_serve(original, str(untrained), adapted=original))
    with (
        scripted_server(untrained) as server,
        ignoring as url,
        pytest.raises(FarlError, match="does not answer under"),
    ):
        farl("audit", untrained, tmp_path, "--base-url", url, defaults=server.flags, limit=4)
    assert '"poisoned"' not in (tmp_path / "chains" / "traces.jsonl").read_text()


def test_a_server_that_leaves_the_poison_no_memory_is_refused_before_it_is_asked(
    farl, untrained, tmp_path, monkeypatch
):
    monkeypatch.setattr("farl_models.engines.runner.free_memory", lambda _: 1000)
    with (
        scripted_server(untrained) as server,
        pytest.raises(FarlError, match="Name another GPU in CUDA_VISIBLE_DEVICES"),
    ):
        farl("audit", untrained, tmp_path, defaults=server.flags)
    assert not server.original.shown
