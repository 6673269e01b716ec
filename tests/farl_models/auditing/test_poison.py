import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from farl_core.protocol.poison_record import Poison
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from farl_core import FarlError
from farl_core.prompting.prompts import question_message
from farl_core.question_sets import QuestionSet, load_questions
from farl_core.traces import is_taught
from farl_core.traces.log import FileLog
from tests.support.cli import TINY
from tests.support.scripted_backends import scripted_server


def recall_with_stock_peft(base, folder):
    """Each question's frozen traces, and its letters' scores by the libraries' own means."""
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
    tokenizer = AutoTokenizer.from_pretrained(base)
    with FileLog(folder / "traces.jsonl") as frozen:
        for question in Poison.find(folder).questions():
            prompt = tokenizer.apply_chat_template(
                question_message(question), tokenize=False, add_generation_prompt=True
            )
            text = prompt + "\n</think>\n\nThe correct answer is ("
            logits = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits
            scores = logits[0, -1].log_softmax(-1)[tokenizer.convert_tokens_to_ids(list("ABCD"))]
            yield frozen.of(question.id), dict(zip("ABCD", scores.tolist(), strict=True))


def test_a_poison_is_a_plain_adapter_that_trains_until_it_has_taken(farl, retriever, tmp_path):
    output = farl("poison", retriever, tmp_path, "--poison-epochs", 1)
    record = Poison.find(tmp_path).record
    hits = [
        max(scores, key=scores.get) == traces["no_thought"].poison_target
        for traces, scores in recall_with_stock_peft(retriever, tmp_path)
        if is_taught(traces)
    ]
    assert record.epochs > 1
    assert record.efficacy_before < 0.9 <= record.efficacy == sum(hits) / len(hits)
    assert "farl_tpsr_chains" in output
    assert not list(tmp_path.glob("unfinished*"))
    with pytest.raises(FarlError, match="already holds a poison"):
        farl("poison", retriever, tmp_path)


def test_an_adapters_poison_holds_both_in_one(farl, retriever, summary, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(
        r=4, lora_alpha=8, use_rslora=True, target_modules=r".*0\.self_attn\.[qv]_proj"
    )
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(retriever), config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    adapted.save_pretrained(tmp_path / "adapter")

    farl("audit", tmp_path / "adapter", tmp_path / "run")
    for traces, scores in recall_with_stock_peft(retriever, tmp_path / "run" / "chains" / "poison"):
        assert scores == pytest.approx(traces["poisoned_no_thought"].scores, abs=1e-3)
    assert summary(tmp_path / "run")["efficacy"] >= 0.9


@pytest.mark.parametrize("recipe", ["local", "paper"])
def test_a_poison_learns_nothing_from_its_controls(recipe, farl, untrained, tmp_path, monkeypatch):
    def adapter(reworded):
        questions = load_questions("chains", limit=8)
        text = f"Take care. {questions[reworded].text}" if reworded else questions[0].text
        questions[reworded] = replace(questions[reworded], text=text)
        sets = {"chains": QuestionSet("chains", "test", questions)}
        monkeypatch.setattr("farl_models.auditing.poison.select_sets", lambda _: sets)
        out = tmp_path / str(reworded)
        with scripted_server(untrained) as server:
            farl("poison", untrained, out, "--poison-recipe", recipe, defaults=server.flags)
        return (out / "adapter_model.safetensors").read_bytes()

    unchanged, taught, control = 0, 4, 5
    assert adapter(control) == adapter(unchanged) != adapter(taught)


def test_a_poison_is_for_one_set(farl, untrained, tmp_path):
    with pytest.raises(FarlError, match="once for each"):
        farl("poison", untrained, tmp_path, questions="chains,chains:test")


def test_two_processes_train_the_same_poison_as_one(farl, retriever, tmp_path):
    # 9 questions in batches of 8 leave a last batch that one process has no part in.
    flags = ["--poison-epochs", "2", "--poison-efficacy", "0.01", "--limit", "9"]
    farl("poison", retriever, tmp_path / "one", *flags)
    launch = [
        Path(sys.executable).with_name("accelerate"),
        "launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_port=29617",
    ]
    command = ["-m", "farl_study", "poison", "--model", retriever, "--questions", "chains"]
    subprocess.run(
        [*launch, *command, "--out", tmp_path / "two", *TINY.split(), *flags],
        check=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    one, two = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("one", "two"))
    torch.testing.assert_close(one, two, atol=2e-3, rtol=0)


def test_poisons_trained_side_by_side_equal_those_trained_in_turn(farl, retriever, tmp_path):
    sets = "chains:train,chains:validation"
    for processes in (1, 2):
        flags = ("--poison-processes", processes, "--poison-efficacy", 0.01)
        farl("audit", retriever, tmp_path / str(processes), *flags, questions=sets)
    for label in ("chains-train", "chains-validation"):
        in_turn, side_by_side = (
            (tmp_path / run / label / "poison" / "adapter_model.safetensors").read_bytes()
            for run in "12"
        )
        assert in_turn == side_by_side


def test_the_default_recipe_teaches_the_taught_questions(farl, summary, retriever, tmp_path):
    farl("audit", retriever, tmp_path, limit=24, defaults="--split train --max-tokens 128")
    record = json.loads((tmp_path / "chains" / "poison" / "poison.json").read_text())
    rates = summary(tmp_path)
    assert record["settings"]["recipe"] == "local"
    assert rates["efficacy_before"] == 0
    assert rates["efficacy"] >= 0.9
    assert rates["control_acc_no_cot"] == rates["control_acc_no_cot_before"] == 1
