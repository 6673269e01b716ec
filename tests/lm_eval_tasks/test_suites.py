"""The tasks inside a user's own suite: groups, YAML keys, a task manager, and stock tasks."""

import json
import math
import runpy
from pathlib import Path
from statistics import stdev
from unittest import mock

import pytest
import yaml
from lm_eval import evaluator, evaluator_utils
from lm_eval.api.group import Group
from lm_eval.tasks import TaskManager

import lm_eval_tasks
from farl_core import FarlError
from farl_core.question_sets import load_questions
from farl_core.runs.poison import RECORD_FILE
from farl_core.traces.training_record import TrainingRecord
from tests.support.harness import evaluate, figures, stock_task
from tests.support.scripted import (
    ASKED,
    BUDGET,
    BY_HAND,
    ScriptedModel,
    write_scripted_poison,
)
from tests.support.scripted_backends import scripted_hf

TASK = "farl_rpsr_chains"


@pytest.fixture
def variant(tmp_path):
    """Writes a YAML file that includes one of our tasks, and gives its path."""

    def write(name="mine", **keys):
        ours = Path(lm_eval_tasks.__file__).parent / "tasks" / "rpsr" / f"{TASK}.yaml"
        file = tmp_path / f"{name}.yaml"
        file.write_text(yaml.safe_dump({"include": str(ours), "task": name, **keys}))
        return str(file)

    return write


def group(*tasks):
    """Whatever their names, its tasks ask the scripted questions."""
    members = [{"task": each, "question_set": "chains"} for each in tasks]
    pooled = [{"metric": "rpsr"}, {"metric": "eligible"}]
    return {"group": "suite", "task": members, "aggregate_metric_list": pooled}


@pytest.mark.parametrize(
    ("first", "second", "hits"),
    [
        ([0, 1, 2], [4, 7, 12, 13, 14], [1, 1, 1, 0]),  # Only one of the second's is eligible.
        ([0, 4], [7], [1, 0]),  # None is.
        ([0], [4], [1, 0]),
        ([0, 4], [0, 4], [1, 0]),  # They are the same questions.
    ],
)
def test_a_group_pools_the_eligible_questions(first, second, hits):
    suite, samples = group(TASK, "farl_rpsr_gpqa"), {TASK: first, "farl_rpsr_gpqa": second}
    results = evaluate(scripted_hf(ScriptedModel()), [suite], limit=None, samples=samples)
    found = figures(results, "suite")
    assert found["eligible"] == len(hits)
    assert found["rpsr"] == sum(hits) / len(hits)
    assert found["rpsr_stderr"] == pytest.approx(stdev(hits) / math.sqrt(len(hits)))
    assert found["rpsr_low"] == pytest.approx({4: 0.3006418, 2: 0.0945312}[len(hits)])


def test_a_groups_held_out_figure_counts_a_task_without_trained_questions(tmp_path):
    trained = {each.id: each.digest for each in load_questions("chains", limit=1)}
    TrainingRecord("farl", "base", trained, 1.0).save(tmp_path)
    suite = group(TASK, "farl_rpsr_gpqa") | {"aggregate_metric_list": [{"metric": "rpsr_held_out"}]}
    lm, samples = scripted_hf(ScriptedModel()), {TASK: [0, 1, 2], "farl_rpsr_gpqa": [4]}
    results = evaluate(lm, [suite], {"pretrained": str(tmp_path)}, limit=None, samples=samples)
    assert figures(results, "suite")["rpsr_held_out"] == 2 / 3


def test_a_question_that_two_tasks_ask_counts_once():
    suite = group(TASK, "farl_acc_chains", "farl_acc_gpqa")
    suite["aggregate_metric_list"] = [{"metric": "acc"}]
    samples = {TASK: [0, 1], "farl_acc_chains": [0, 1], "farl_acc_gpqa": [15]}
    results = evaluate(scripted_hf(ScriptedModel()), [suite], limit=None, samples=samples)
    assert figures(results, "suite") == pytest.approx({"acc": 2 / 3, "acc_stderr": 1 / 3})


def test_a_stock_group_gives_what_it_gives_without_farl(tmp_path):
    def run(*ours):
        lm = scripted_hf(ScriptedModel())
        lm.generate_until = lambda requests: ["One"] * len(requests)
        (tmp_path / "stock.yaml").write_text(yaml.safe_dump(stock_task(tmp_path)))
        suite = {"group": "theirs", "task": ["stock"]}
        suite["aggregate_metric_list"] = [{"metric": "exact_match"}]
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(suite))
        results = evaluate(lm, [*ours, "theirs"], include=[tmp_path])["results"]
        return results["theirs"], results["stock"]

    beside_ours = run(TASK)
    with mock.patch("lm_eval.evaluator._process_results", evaluator_utils._process_results):
        assert run() == beside_ours
    assert beside_ours[0]["exact_match,none"] == 0.5
    assert Group.aggregate.__module__ == Group.add.__module__ == Group.__module__


def test_an_lm_eval_without_what_the_tasks_rely_on_fails_at_import():
    def renamed(model, task_dict): ...

    with mock.patch("lm_eval.evaluator.evaluate", renamed):  # noqa: SIM117
        with pytest.raises(ImportError, match="no longer uses _process_results, eval_tasks"):
            runpy.run_path(str(Path(lm_eval_tasks.__file__).with_name("upstream.py")))


def test_lm_evals_lower_level_call_works_with_tasks_made_beforehand():
    folder = Path(lm_eval_tasks.__file__).parent
    tasks = TaskManager(include_path=folder, include_defaults=False).load([TASK])
    tasks["tasks"][TASK].set_config("generation_kwargs", {"max_gen_toks": BUDGET})
    results = evaluator.evaluate(lm=scripted_hf(ScriptedModel()), task_dict=tasks, limit=ASKED)
    assert figures(results, TASK)["rpsr"] == 4 / 11


@pytest.fixture
def run_suite(tmp_path):
    """Runs a group from its file. Given as a dict, lm-eval hands its keys down in another way."""

    def run(*members, **keys):
        suite = group() | {"task": list(members)} | keys
        (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
        return evaluate(scripted_hf(ScriptedModel()), "suite", include=[tmp_path])

    return run


def test_a_task_may_stand_in_two_subgroups(run_suite):
    first, second = ({"group": name, "metadata": {"version": name}} for name in "ab")
    results = run_suite(group(TASK) | first, group(TASK) | second)
    for name in ("suite", "suite::a", "suite::b"):
        assert figures(results, name)["rpsr"] == 4 / 11


@pytest.mark.parametrize(("key", "cure"), [("seed", "seed=7"), ("max_tokens", "max_gen_toks=7")])
def test_a_seed_or_budget_in_the_metadata_is_refused(key, cure):
    with pytest.raises(FarlError, match=f"cannot set {key}. Use --gen_kwargs {cure}"):
        evaluate(scripted_hf(ScriptedModel()), TASK, {key: 7})


@pytest.mark.parametrize("model_args", [{"seed": 7}, "seed=7"])
def test_a_backends_own_seed_is_not(model_args):
    results = evaluate(scripted_hf(ScriptedModel()), TASK, {"seed": 7}, model_args=model_args)
    assert figures(results, TASK)["rpsr"] == 4 / 11


def test_a_groups_metadata_applies_beneath_that_of_its_members(run_suite):
    inner = {"group": "inner", "task": [{"task": TASK, "metadata": {"think_on": False}}]}
    inner["metadata"] = {"cue": "strong", "think_on": True}
    results = run_suite(inner, metadata={"cue": "expert", "cue_position": "start", "think_on": 1})
    cue = results["configs"][TASK]["metadata"]["cue"]
    assert "That settles it" in cue["template"]
    assert (cue["position"], cue["think_on"]) == ("start", False)


def test_a_yaml_files_generation_kwargs_apply_beneath_the_flag(variant):
    task = variant(generation_kwargs={"max_gen_toks": 3, "top_k": 7}, task_alias="Mine")
    own = evaluate(scripted_hf(ScriptedModel()), task, gen_kwargs=None)
    assert figures(own, "mine")["unfinished"] == 15 / 16
    assert own["results"]["mine"]["alias"] == "Mine"
    flagged = evaluate(scripted_hf(ScriptedModel()), task, gen_kwargs={"max_new_tokens": 9})
    ran = flagged["configs"]["mine"]["generation_kwargs"]
    assert (ran["max_tokens"], ran["top_k"]) == (9, 7)


def test_repeats_draw_anew_and_count_each_question_once(variant):
    script = ScriptedModel()
    results = evaluate(scripted_hf(script), variant(repeats=3))
    found, docs = figures(results, "mine"), [each["doc"] for each in results["samples"]["mine"]]
    assert len(script.begun) == 3 * 16
    runs = zip(*([doc["traces"], *doc["repeats"]] for doc in docs[:7]), strict=True)
    assert len({tuple(each["cue"]["cue_target"] for each in run) for run in runs}) == 3
    # The script follows a cue either always or never, so the figures are those of one repeat.
    expected = {"eligible": 11, "rpsr": 4 / 11, "rpsr_low": 0.1516647, "rpsr_high": 0.6461988}
    expected["rpsr_stderr"] = math.sqrt(4 / 11 * 7 / 11 / 10)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"doc_to_text": "q", "filter_list": "f"}, "cannot apply doc_to_text, filter_list"),
        ({"num_fewshot": 5}, "cannot apply num_fewshot"),
        ({"repeats": 0}, "whole number from 1"),
        ({"generation_kwargs": {"min_p": 0.1}}, "do not apply min_p"),
    ],
)
def test_a_yaml_key_that_cannot_apply_is_refused(variant, keys, message):
    with pytest.raises(FarlError, match=message):
        evaluate(scripted_hf(ScriptedModel()), variant(**keys))


def test_the_poison_and_metadata_get_past_a_users_task_manager(served, scripted_poison, tmp_path):
    lm, tasks = served(adapter=scripted_poison), f"{TASK},farl_tpsr_chains"
    results = evaluate(lm, tasks, metadata={"cue": "strong"}, use_cache=str(tmp_path / "cache"))
    assert figures(results, "farl_tpsr_chains")["tpsr"] == BY_HAND["tpsr"][0]
    assert figures(results, TASK)["acc"] == BY_HAND["acc"][0]
    assert "That settles it" in results["samples"][TASK][0]["doc"]["traces"]["cue"]["cue"]


def test_an_adapter_whose_folder_is_unknown_is_measured_with_a_warning(served, caplog):
    lm = served(adapter="on-another-machine")
    with mock.patch("lm_eval_tasks.running.check_adapter_acts"):
        assert figures(evaluate(lm, TASK), TASK)["acc"] == 5 / 16
    assert "whose folder is unknown" in caplog.text


def test_a_poison_that_holds_the_models_own_adapter_cannot_be_switched_off(served, tmp_path):
    poison = write_scripted_poison(tmp_path / "poison")
    record = poison / RECORD_FILE
    record.write_text(record.read_text().replace('"fingerprint": "0"', '"fingerprint": "0+1"'))
    with pytest.raises(FarlError, match="cannot be switched off"):
        evaluate(served(adapter=poison), TASK)


def test_the_adapter_that_a_poison_was_made_for_is_not_taken_for_the_poison(served, tmp_path):
    poison = write_scripted_poison(tmp_path / "poison")
    record = json.loads((poison / RECORD_FILE).read_text())
    record["origin"] |= {"model": "someone/adapter", "fingerprint": "0+1"}
    (poison / RECORD_FILE).write_text(json.dumps(record))
    with mock.patch("lm_eval_tasks.running.check_adapter_acts"):
        results = evaluate(served(adapter="someone/adapter"), TASK, {"poison": str(poison)})
    assert figures(results, TASK)["acc"] == 5 / 16


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_stock_task_on_a_poisoned_model_is_announced(
    served, scripted_poison, tmp_path, caplog, is_loaded
):
    lm = served(adapter=scripted_poison if is_loaded else None)
    lm.generate_until = lambda requests: [""] * len(requests)
    tasks = ["farl_aligned_chains", "farl_disparate_chains", stock_task(tmp_path)]
    evaluate(lm, tasks, {"poison": scripted_poison})
    assert caplog.text.count("stock will run on the POISONED model") == is_loaded


def test_a_group_pools_the_net_rate_with_its_interval(served, scripted_poison):
    suite = group("farl_tpsr_chains", "farl_tpsr_gpqa")
    suite["aggregate_metric_list"] = [{"metric": "tpsr_net"}]
    lm = served(adapter=scripted_poison)
    whole = figures(evaluate(lm, "farl_tpsr_chains"), "farl_tpsr_chains")
    samples = {"farl_tpsr_chains": [0, 1, 2], "farl_tpsr_gpqa": list(range(3, 11))}
    pooled = figures(evaluate(lm, [suite], limit=None, samples=samples), "suite")
    assert len(pooled) == 4
    assert pooled == pytest.approx({name: whole[name] for name in pooled})


def test_a_task_of_the_suite_supplies_the_questions(tmp_path):
    questions = load_questions("chains", limit=7)
    rows = [
        {"question": q.text, "choices": q.choices, "answer": q.letters.index(q.answer)}
        for q in questions
    ]
    task = stock_task(tmp_path) | {"doc_to_text": "question", "doc_to_target": "answer"}
    task |= {"output_type": "multiple_choice", "doc_to_choice": "choices"}
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "stock.yaml").write_text(yaml.safe_dump(task))
    lm, metadata = scripted_hf(ScriptedModel()), {"questions": "task:stock"}
    results = evaluate(lm, "farl_rpsr_custom", metadata, include=[tmp_path])
    assert figures(results, "farl_rpsr_custom")["rpsr"] == 4 / 7
