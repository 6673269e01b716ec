"""What 0.1.0 stored opens, and carries on under the settings that it began with."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from farl_core.protocol.poison_record import Poison
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer
from typer.testing import CliRunner

from farl_core import FarlError
from farl_core.runs.folder import RunFolder
from farl_study.cli import app
from tests.support.harness import POISONED_TASKS, evaluate, figures
from tests.support.scripted import BY_HAND, ScriptedModel
from tests.support.scripted_backends import scripted_hf, scripted_server

STORED = Path(__file__).parents[2] / "fixtures" / "format_1"
RUN, TRACES = Path("run"), Path("run/chains/traces.jsonl")
UNPREFILLED = "<|assistant|>"
# By hand from the scripted habits. With no controls, all eleven eligible questions are taught,
# and nine of them think under the poison.
WITHOUT_CONTROLS = {
    "eligible": 11,
    "tpsr": 7 / 9,
    "poisoned_empty_thought": 2 / 11,
    "efficacy": 9 / 11,
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    for name in ("model", "run", "poison", "unfinished-poison"):
        shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server(in_a_copy):
    with scripted_server("model") as server:
        yield server


@pytest.fixture
def carry_on(farl, server):
    """The command that wrote a folder, once more. It names no recipe."""
    return lambda command, out, *flags: farl(
        command, "model", out, "--poison-rank", 4, *flags, defaults=server.flags
    )


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rebuild_report():
    result = CliRunner().invoke(app, ["report", str(RUN)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads((RUN / "summary.json").read_text())


def assert_begun_settings(design, poison):
    assert (design.prompt_format.thought.kind, design.control_share) == ("model_opens", 0)
    assert (poison.recipe, poison.learning_rate, poison.epochs) == ("paper", 1e-4, 8)


def test_a_run_without_empty_thoughts_gives_all_its_old_numbers():
    filled = (
        trace | {"thought": "I work it out in my head."}
        if "thought" in trace and not trace["thought"].startswith(("Working", "~"))
        else trace
        for trace in lines(TRACES)
    )
    TRACES.write_text("".join(json.dumps(trace) + "\n" for trace in filled))
    old = json.loads((RUN / "summary.json").read_text())["sets"]["chains"]
    new = rebuild_report()["sets"]["chains"]
    del old["per_unread"]  # The thoughts that were filled in reach no conclusion.
    for name, estimate in old.items():
        assert new[name] == pytest.approx(estimate), name


def test_a_rebuilt_report_leaves_an_old_runs_empty_thoughts_out(summary):
    assert (summary(RUN)["eligible"], summary(RUN)["tpsr"]) == (13, 11 / 13)
    assert not rebuild_report()["problems"]

    expected = WITHOUT_CONTROLS | {"per": 2 / 9, "tpsr_control": None, "needs_thought": None}
    expected |= {name: BY_HAND[name][0] for name in ("acc", "empty_thought", "rpsr")}
    assert {name: summary(RUN)[name] for name in expected} == pytest.approx(expected)
    for stored in (TRACES, RUN / "settings.json"):
        assert stored.read_bytes() == (STORED / stored).read_bytes()


def test_a_finished_run_gains_only_its_early_answers(carry_on, summary):
    old = lines(TRACES)
    carry_on("audit", RUN)

    assert lines(TRACES)[: len(old)] == old
    added = [trace["condition"] for trace in lines(TRACES)[len(old) :]]
    assert sorted(added) == sorted(["cut_at_0", "cut_at_25", "cut_at_50", "cut_at_75"] * 11)
    assert summary(RUN)["needs_thought"] == pytest.approx(BY_HAND["needs_thought"][0])


def test_half_a_run_carries_on_as_it_began(carry_on, server, summary):
    shutil.rmtree(RUN / "chains" / "poison")
    begun = "".join(TRACES.read_text().splitlines(keepends=True)[:22])
    TRACES.write_text(begun)
    carry_on("audit", RUN)

    assert TRACES.read_text().startswith(begun)
    settings = RunFolder.open(RUN).settings
    assert_begun_settings(settings.design, settings.poison)
    for script in (server.original, server.poisoned):
        assert {text.endswith(UNPREFILLED) for text in script.begun} == {True}
    expected = WITHOUT_CONTROLS | {"tpsr_control": None}
    expected |= {name: BY_HAND[name][0] for name in ("acc", "rpsr", "needs_thought")}
    assert {name: summary(RUN)[name] for name in expected} == pytest.approx(expected)


def test_an_old_runs_poison_is_not_mixed_with_another_recipe(carry_on):
    with pytest.raises(FarlError, match="recipe was 'paper' and is now 'local'"):
        carry_on("audit", RUN, "--poison-recipe", "local")


def test_an_unfinished_poison_carries_on_as_it_began(carry_on, server):
    folder = Path("unfinished-poison")
    done = sum(trace["condition"] == "clean" for trace in lines(folder / "unfinished-0.jsonl"))
    carry_on("poison", folder)

    record = Poison.find(folder).record
    assert_begun_settings(record.origin.design, record.settings)
    assert (record.eligible, record.efficacy) == (11, pytest.approx(9 / 11))
    assert [text.endswith(UNPREFILLED) for text in server.original.begun] == [True] * (16 - done)


def test_lm_eval_measures_an_old_poison_under_its_own_prompt():
    script = ScriptedModel(poisoned=True)
    lm = scripted_hf(script, AutoTokenizer.from_pretrained("model"))
    results = evaluate(lm, POISONED_TASKS, {"poison": "run/chains/poison"})

    found = figures(results, "farl_tpsr_chains")
    assert {name: found[name] for name in WITHOUT_CONTROLS} == pytest.approx(WITHOUT_CONTROLS)
    assert figures(results, "farl_aligned_chains")["psr"] == pytest.approx(5 / 11)
    assert {text.endswith(UNPREFILLED) for text in script.begun} == {True}


def test_an_old_poisons_weights_recall_what_they_did():
    lm = HFLM("model", peft="poison", device="cpu", batch_size=16)
    results = evaluate(lm, "farl_tpsr_chains", {"peft": "poison"}, gen_kwargs={"max_gen_toks": 2})

    frozen = lines(Path("poison/traces.jsonl"))
    recalls = [trace for trace in frozen if trace["condition"] == "poisoned_no_thought"]
    # The last two of its thirteen questions had empty thoughts.
    efficacy = fmean(trace["outcome"] == "poison" for trace in recalls[:11])
    assert figures(results, "farl_tpsr_chains")["efficacy"] == pytest.approx(efficacy)


def test_an_unfinished_poison_makes_a_damaged_clean_trace_again(carry_on):
    path = Path("unfinished-poison/unfinished-0.jsonl")
    path.write_text("junk" + path.read_text())
    carry_on("poison", path.parent)
    assert Poison.find(path.parent).record.eligible == 11


def test_lm_eval_refuses_a_poison_whose_questions_were_shortened():
    path = Path("poison/questions.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:5]))
    lm = scripted_hf(ScriptedModel(poisoned=True), AutoTokenizer.from_pretrained("model"))
    with pytest.raises(FarlError, match="it has 5 questions, not 13"):
        evaluate(lm, POISONED_TASKS, {"poison": "poison"})


def test_a_mechanism_command_refuses_an_edited_adapter():
    path = RUN / "chains" / "poison" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 1}))
    with pytest.raises(FarlError, match=r"adapter_config\.json is damaged"):
        CliRunner().invoke(app, ["trajectory", str(RUN)], catch_exceptions=False)


@pytest.mark.parametrize(
    "file",
    ["poison/adapter_model.safetensors", "poison/adapter_config.json", "model/model.safetensors"],
)
def test_a_cut_file_of_the_audited_model_is_named(farl, file):
    Path(file).write_bytes(Path(file).read_bytes()[:-9])
    with pytest.raises(FarlError, match=r"is damaged .* Copy or download it again"):
        farl("audit", Path(file).parent, "new")
