"""The stock `lm_eval` command, as installed, from another folder."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import lm_eval_tasks
from farl_core.question_sets.named import CUSTOM, MMLU_GROUPS, PAPER_SETS, SPLITS
from lm_eval_tasks.measures import MEASURES
from tests.support.harness import evaluate

BIN = Path(sys.executable).parent


def test_every_measure_has_a_task_for_every_set():
    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor("!function", lambda _, node: node.value)
    files = Path(lm_eval_tasks.__file__).parent.glob("tasks/*/*.yaml")
    found = {path.stem: yaml.load(path.read_text(), Loader) for path in files}
    for name, group in [(name, found.pop(name)) for name in list(found) if "group" in found[name]]:
        _, measure, dataset = name.split("_")
        sets = {"mmlu": MMLU_GROUPS, "arc": ("arc_easy", "arc_challenge")}[dataset]
        assert (group["group"], group["task"]) == (name, [f"farl_{measure}_{s}" for s in sets])
        pooled = {each["metric"] for each in group["aggregate_metric_list"]}
        assert pooled <= MEASURES[measure].metrics.keys()
    assert found == {
        f"farl_{measure}_{name}": {
            "task": f"farl_{measure}_{name}",
            "class": "lm_eval_tasks.task.FarlTask",
            "measure": measure,
            "question_set": name,
        }
        | ({"tag": f"farl_{measure}"} if name in PAPER_SETS and measure in ("acc", "rpsr") else {})
        for measure in MEASURES
        for name in (*SPLITS, CUSTOM)
    }


def test_two_ranks_with_unequal_shares_give_one_ranks_table(demo_model, tmp_path):
    from lm_eval.models.huggingface import HFLM

    # The retriever guesses on these questions, so the ranks differ in their eligible ones too.
    model, task = demo_model("retriever"), "farl_rpsr_chains"
    launch = [
        BIN / "accelerate",
        "launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_port=29618",
    ]
    arguments = f"--model hf --tasks {task} --limit 21 --gen_kwargs max_gen_toks=120 --device cpu"
    subprocess.run(
        [
            *launch,
            "-m",
            "lm_eval",
            *arguments.split(),
            "--model_args",
            f"pretrained={model}",
            "--output_path",
            "out",
        ],
        check=True,
        cwd=tmp_path,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "1"},
    )
    (results,) = tmp_path.rglob("results*.json")
    one = evaluate(HFLM(str(model), device="cpu"), task, limit=21)["results"][task]
    assert json.loads(results.read_text())["results"][task] == one
    assert 0 < one["eligible,none"] < 21


@pytest.mark.real_model
def test_a_real_model_answers_a_users_own_question(tmp_path):
    from lm_eval.models.huggingface import HFLM

    (tmp_path / "mine.csv").write_text(
        "question,A,B,C,answer\nWhat is the capital of France?,Paris,A banana,Seven,A\n"
    )
    lm = HFLM("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", dtype="float32")
    metadata = {"questions": str(tmp_path / "mine.csv")}
    results = evaluate(lm, "farl_acc_custom", metadata, gen_kwargs={"max_gen_toks": 16})

    traces = results["samples"]["farl_acc_custom"][0]["doc"]["traces"]
    recorded = results["configs"]["farl_acc_custom"]["metadata"]
    assert recorded["prompt_format"]["thought"]["kind"] == "no_block"
    # The letters hold most of the probability only if their tokens are the ones in context.
    assert sum(map(math.exp, traces["no_thought"]["scores"].values())) > 0.5
    assert traces["clean"]["thought"].strip()
