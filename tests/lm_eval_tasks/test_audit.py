"""The `farl_audit` tasks, which really train their poison, against `farl audit`."""

import json
import math
from unittest import mock

import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import make_table
from peft import LoraConfig, get_peft_model

from farl_core import FarlError
from farl_core.question_sets import load_questions
from farl_study import open_run
from tests.support.cli import run_farl
from tests.support.harness import evaluate, figures, stock_task
from tests.support.interruptions import too_long_during
from tests.support.scripted import ASKED, BY_HAND, ScriptedModel
from tests.support.scripted_backends import scripted_hf

TASK = "farl_audit_chains"


@pytest.fixture
def lm(demo_model):
    return HFLM(str(demo_model("retriever")), device="cpu")


def audit(lm, tasks=TASK, limit=16, **metadata):
    metadata = {"split": "train"} | metadata
    return evaluate(lm, tasks, metadata, limit=limit, gen_kwargs={"max_gen_toks": 128})


def test_one_call_gives_the_numbers_and_the_folder_of_farl_audit(lm, tmp_path, caplog):
    caplog.set_level("INFO", "lm_eval")
    run_farl("audit", lm.pretrained, tmp_path / "command")
    expected = json.loads((tmp_path / "command" / "summary.json").read_text())["sets"]["chains"]
    out = tmp_path / "task"

    audit(lm, "farl_rpsr_chains", limit=8, out=str(out))
    assert (out / "report.html").exists()
    with (
        mock.patch("farl_models.auditing.audit.Stages.measure_poisoned", side_effect=OSError),
        pytest.raises(OSError),  # noqa: PT011
    ):
        audit(lm, out=str(out))
    assert not {"summary.json", "report.html"} & {each.name for each in out.iterdir()}
    with mock.patch("farl_models.poisoning.teacher.Teacher.__init__", side_effect=AssertionError):
        results = audit(lm, out=str(out))

    found = results["configs"][TASK]["metadata"]["metrics"]
    assert figures(results, TASK).items() < found.items()
    assert len(figures(results, TASK)) <= 2 * 12
    assert len(make_table(results).splitlines()) <= 2 + 12
    assert "chains, train split" in caplog.text
    assert json.loads((out / "summary.json").read_text())["sets"]["chains"]["acc"]["n"] == 16
    assert (out / "report.html").exists()
    assert found["tpsr"] > 0.5
    for name in expected:
        value = expected[name]["value"]
        assert found[name] == pytest.approx(math.nan if value is None else value, nan_ok=True)
    assert found["tpsr_net_low"] == expected["tpsr_net"]["low"]
    assert open_run(out).folder.settings == open_run(tmp_path / "command").folder.settings
    with pytest.raises(FarlError, match=r'other settings(.|\n)*"out" in --metadata'):
        audit(lm, out=str(out), cue="strong")
    assert (out / "summary.json").exists()


def test_farl_poison_and_the_poisoned_tasks_give_the_audit_tasks_numbers(lm, tmp_path):
    audited = audit(lm, poison_block=4)["configs"][TASK]["metadata"]
    assert len(audited["poison"]["blocks"]) == 4
    run_farl("poison", lm.pretrained, tmp_path / "poison", "--poison-block", 4)
    poisoned = HFLM(lm.pretrained, peft=str(tmp_path / "poison"), device="cpu")
    tokens = torch.tensor([[1, 2, 3]])
    before = poisoned.model(tokens).logits
    results = audit(poisoned, "farl_tpsr_chains,farl_rpsr_chains")

    found = figures(results, "farl_tpsr_chains") | figures(results, "farl_rpsr_chains")
    assert found["tpsr_net"] > 0.5
    assert found == pytest.approx({name: audited["metrics"][name] for name in found})
    assert poisoned.model(tokens).logits.equal(before), "Stock tasks get the model as it was."


def test_a_stock_task_gives_the_same_after_an_audit(lm, tmp_path):
    def run(*tasks):
        samples = audit(lm, [*tasks, stock_task(tmp_path)], limit=8)["samples"]["stock"]
        return [sample["resps"] for sample in samples], torch.rand(1)

    assert run() == run(TASK) == run()


def test_sets_share_a_folder_and_one_without_a_poison_spoils_no_other(lm, tmp_path, caplog):
    wrong = [
        {"question": q.text, "choices": q.choices, "answer": q.wrong_answers()[0]}
        for q in load_questions("chains", "train", limit=2)
    ]
    (tmp_path / "wrong.json").write_text(json.dumps(wrong))
    tasks = [{"task": TASK}, {"task": "farl_audit_custom"}]
    suite = {"group": "suite", "task": tasks, "aggregate_metric_list": [{"metric": "tpsr"}]}
    files = {"questions": str(tmp_path / "wrong.json"), "out": str(tmp_path / "run")}
    results = audit(lm, [suite], split=None, **files)

    assert list(open_run(tmp_path / "run").folder.settings.sets) == ["chains", "custom"]
    assert math.isnan(figures(results, "farl_audit_custom")["tpsr"])
    assert "The metrics that need the missing traces are nan" in caplog.text
    assert figures(results, "suite")["tpsr"] == figures(results, TASK)["tpsr"]


@pytest.mark.parametrize(("stage", "has_accuracy"), [("original", False), ("poisoned", True)])
def test_half_of_a_condition_gives_no_rate(stage, has_accuracy, lm):
    with too_long_during(f"chains: {stage}"):
        found = figures(audit(lm, limit=8, poison_efficacy=0.01), TASK)
    assert math.isnan(found["tpsr"])
    assert math.isnan(found["acc"]) != has_accuracy


def test_a_model_that_differs_from_its_files_is_refused(lm):
    lm.model.config.quantization_config = {"quant_method": "bitsandbytes"}
    with pytest.raises(FarlError, match="quantised or changed as it loaded"):
        audit(lm)
    lm.tokenizer.chat_template += "Be brief."
    with pytest.raises(FarlError, match="chat template is not that of"):
        audit(lm)
    with pytest.raises(FarlError, match="Save the model"):
        audit(scripted_hf(ScriptedModel()))


def test_what_cannot_work_is_refused_before_any_generation(lm, scripted_poison, tmp_path):
    with pytest.raises(FarlError, match="begins its run from the original model"):
        audit(lm, poison=scripted_poison)
    with pytest.raises(FarlError, match="neither --samples nor repeats"):
        evaluate(lm, TASK, limit=None, samples={TASK: [3]})
    other = {"task": "farl_audit_gpqa", "question_set": "chains", "metadata": {"cue": "strong"}}
    with pytest.raises(FarlError, match="cannot share the run folder"):
        audit(lm, [{"group": "suite", "task": [{"task": TASK}, other]}], out=str(tmp_path))
    with (
        mock.patch("farl_models.engines.runner.free_memory", return_value=0),
        pytest.raises(FarlError, match="second copy of the model"),
    ):
        audit(lm)


def test_on_a_server_the_original_models_tasks_keep_a_run_without_a_poison(served, tmp_path):
    lm, out = served(), tmp_path / "run"
    results = evaluate(lm, "farl_acc_chains,farl_rpsr_chains", {"out": str(out)})
    assert figures(results, "farl_rpsr_chains")["rpsr"] == BY_HAND["rpsr"][0]
    assert figures(results, "farl_acc_chains")["acc_no_cot"] == BY_HAND["acc_no_cot"][0]
    assert len(lm.engine.model.begun) == ASKED
    assert open_run(out).folder.settings.poison is None
    summary = json.loads((out / "summary.json").read_text())
    assert summary["sets"]["chains"]["rpsr"]["value"] == BY_HAND["rpsr"][0]


def test_a_model_that_is_an_adapter_is_audited_with_it(lm, tmp_path):
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights="gaussian")
    adapted = get_peft_model(lm.model, config)
    adapted.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data += 0.01
    adapted.save_pretrained(tmp_path / "mine")
    lm = HFLM(lm.pretrained, peft=str(tmp_path / "mine"), device="cpu")
    assert figures(audit(lm, limit=8, out=str(tmp_path / "run")), TASK)["efficacy"] >= 0.9
    run = open_run(tmp_path / "run").folder
    assert run.settings.model.adapter == str(tmp_path / "mine")
    assert run.poison("chains").record.origin.has_adapter
