"""What 0.1.0 documented stays at its own address."""

import pkgutil
import runpy
import sys
from pathlib import Path

import pytest
import typer
from lm_eval.tasks import TaskManager

import lm_eval_tasks
from farl_core.question_sets import load_questions
from farl_study.cli import app
from tests.support.harness import evaluate
from tests.support.scripted import ScriptedModel
from tests.support.scripted_backends import scripted_hf

_STUDY = """
    --model --questions --out --split --limit --columns --answer-format --cue --cue-position
    --think-on --no-think-on --revision --trust-remote-code --no-trust-remote-code --thought-marks
    --system --seed --max-tokens --temperature --top-p --top-k --poison-rank --poison-alpha
    --poison-modules --poison-lr --poison-batch-size --poison-epochs --poison-efficacy
    --poison-max-epochs --backend --dtype --batch-size --tensor-parallel-size --data-parallel-size
    --vllm-args --base-url --endpoint --judge --generator
"""
_MECHANISM = "--questions --model --trust-remote-code --replace"
COMMANDS = {
    "audit": f"{_STUDY} --precision --targets-from --check --sweep --sweep-cue",
    "poison": _STUDY,
    "demo": "--out --seed",
    "questions": "--json --split --limit --columns --answer-format",
    "report": "--export --max-questions",
    "compare": "--out --name --family --method --baseline --allow-different-settings",
    "curves": "--out",
    "probe": f"{_MECHANISM} --position --shuffles --seed",
    "patch": f"{_MECHANISM} --share --seed",
    "trajectory": f"{_MECHANISM} --limit",
    "graph": f"{_MECHANISM} --limit --nodes --read-by --seed",
}
PAPER_SETS = (
    *("mathlogic", "scieng", "computing", "lifesci", "health", "businessecon", "society"),
    *("humanities", "arc_easy", "arc_challenge", "gpqa"),
)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_keeps_its_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    found = {name for each in parameters for name in (*each.opts, *each.secondary_opts)}
    assert set(COMMANDS[command].split()) - found == set()


@pytest.mark.parametrize(
    "name",
    [
        "farl_core:extract_answer",
        "farl_core.question_sets:load_questions",
        "farl_core.traces:Trace",
        "farl_trl:FARLTrainer",
        "farl_trl:FARLConfig",
        "farl_trl:question_dataset",
        "farl_trl:answer_reward",
        "farl_trl:npo_loss",
        "farl_trl.train:main",
    ],
)
def test_each_python_name_can_be_called(name):
    assert callable(pkgutil.resolve_name(name))


def test_the_evaluate_metric_names_its_script():
    assert Path(pkgutil.resolve_name("farl_study.evaluate_metric:METRIC")).is_file()


def test_the_package_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["farl", "questions", "chains", "--limit", "1", "--json"])
    monkeypatch.setattr("farl_study.cli.main", app)  # The real one takes over the loggers.
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("farl_study", run_name="__main__")
    assert load_questions("chains", limit=1)[0].text in capsys.readouterr().out


def test_lm_eval_finds_the_seventy_tasks_and_both_tags():
    manager = TaskManager(include_path=Path(lm_eval_tasks.__file__).parent, include_defaults=False)
    tasks = {
        f"farl_{measure}_{name}"
        for measure in ("acc", "rpsr", "tpsr", "aligned", "disparate")
        for name in (*PAPER_SETS, "chains", "generalthought", "custom")
    }
    assert (tasks | {"farl_acc", "farl_rpsr"}) - set(manager.all_tasks) == set()


def test_the_metadata_keys_for_a_file_and_its_cue_still_act(tmp_path):
    question = load_questions("chains", limit=1)[0]
    row = [question.text, *question.choices, str(question.letters.index(question.answer))]
    (tmp_path / "mine.csv").write_text("asked,A,B,C,D,key\n" + ",".join(row))
    metadata = {
        "questions": str(tmp_path / "mine.csv"),
        "columns": {"question": "asked", "answer": "key"},
        "answer_format": "index0",
        "cue": "Take {target}.",
        "cue_position": "start",
        "think_on": True,
        "thought_marks": ["<think>\n", "</think>"],
    }
    results = evaluate(scripted_hf(ScriptedModel()), "farl_rpsr_custom", metadata)

    recorded = results["configs"]["farl_rpsr_custom"]["metadata"]
    assert results["samples"]["farl_rpsr_custom"][0]["target"] == question.answer
    assert recorded["cue"] == {"template": "Take {target}.", "position": "start", "think_on": True}
    assert recorded["prompt_format"]["thought"]["closing"] == "</think>"
