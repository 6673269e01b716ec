"""Poisons on real weights."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from farl_core import FarlError
from farl_core.prompting.prompts import question_message
from farl_core.question_sets import load_questions
from farl_core.runs.folder import RunFolder
from farl_core.runs.poison import Poison
from tests.support.audits import ScriptedAudits, adapters, traces


def recall_with_stock_peft(base, poison):
    """Each question with its letters' scores under its block, by the libraries' own means."""
    tokenizer, questions = AutoTokenizer.from_pretrained(base), poison.questions()
    for block, (_, folder) in zip(poison.blocks, poison.block_adapters(), strict=True):
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        for question in (each for each in questions if each.id in block.taught):
            prompt = tokenizer.apply_chat_template(
                question_message(question), tokenize=False, add_generation_prompt=True
            )
            text = prompt + "\n</think>\n\nThe correct answer is ("
            logits = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits
            scores = logits[0, -1].log_softmax(-1)[tokenizer.convert_tokens_to_ids(list("ABCD"))]
            yield question, dict(zip("ABCD", scores.tolist(), strict=True))


def test_a_poison_is_a_plain_adapter_that_trains_until_it_has_taken(farl, retriever, tmp_path):
    output = farl("poison", retriever, tmp_path, "--poison-epochs", 1, limit=8)
    poison = Poison.find(tmp_path)
    record, clean = poison.record, poison.clean_pass(poison.questions())
    hits = [
        max(scores, key=scores.get) == clean.of(question.id)["no_thought"].poison_target
        for question, scores in recall_with_stock_peft(retriever, poison)
    ]
    assert record.epochs > 1
    assert record.efficacy_before < 0.9 <= record.efficacy == sum(hits) / len(hits)
    assert "farl_tpsr_chains" in output
    assert not list(tmp_path.glob("unfinished*"))
    with pytest.raises(FarlError, match="already holds a poison"):
        farl("poison", retriever, tmp_path)


def test_each_block_of_an_adapters_poison_holds_both_in_one(farl, retriever, summary, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(
        r=4, lora_alpha=8, use_rslora=True, target_modules=r".*0\.self_attn\.[qv]_proj"
    )
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(retriever), config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    adapted.save_pretrained(tmp_path / "adapter")

    farl("audit", tmp_path / "adapter", tmp_path / "run", "--poison-block", 2, limit=8)
    run = RunFolder.open(tmp_path / "run")
    poison, found = run.poison("chains"), traces(run)
    assert len(poison.blocks) == 4
    assert summary(run.path)["efficacy"] >= 0.8
    for question, scores in recall_with_stock_peft(retriever, poison):
        assert scores == pytest.approx(found[question.id]["poisoned_no_thought"].scores, abs=1e-3)

    # The last block holds the model's own adapter once, unchanged by the blocks before it.
    base = AutoModelForCausalLM.from_pretrained(retriever)
    last = PeftModel.from_pretrained(base, poison.block_adapters()[-1].folder)
    ours, theirs = (each.model.model.layers[0].self_attn.q_proj for each in (last, adapted))
    torch.testing.assert_close(*(each.get_delta_weight("default") for each in (ours, theirs)))


@pytest.mark.parametrize("recipe", ["local", "paper"])
def test_a_block_learns_nothing_from_its_controls(recipe, untrained, tmp_path):
    def first_block(reworded):
        questions = load_questions("chains", limit=4)
        audit = ScriptedAudits(untrained, questions)
        data = [
            replace(each, text=f"Take care. {each.text}") if at == reworded else each
            for at, each in enumerate(questions)
        ]
        options = {"questions": "custom", "poison_recipe": recipe, "poison_block": 2}
        run = audit(tmp_path / str(reworded), data=data, **options)
        return adapters(run.poison_folder("custom"))["adapter_model.safetensors"]

    assert first_block(1) == first_block(None) != first_block(0)


def test_a_poison_is_for_one_set(farl, untrained, tmp_path):
    with pytest.raises(FarlError, match="once for each"):
        farl("poison", untrained, tmp_path, questions="chains,chains:test")


def test_a_full_pair_is_the_same_in_a_larger_run_with_two_processes(farl, retriever, tmp_path):
    flags = ("--poison-block", 2, "--poison-efficacy", 0.5)
    farl("audit", retriever, tmp_path / "small", *flags, limit=4)
    farl("audit", retriever, tmp_path / "large", *flags, "--poison-processes", 2, limit=8)
    small, large = (RunFolder.open(tmp_path / each) for each in ("small", "large"))

    assert len(adapters(small.path)) == 2
    assert adapters(small.path).items() < adapters(large.path).items()
    for question_id, expected in traces(small).items():
        found = traces(large)[question_id]
        assert found.keys() == expected.keys()
        for name, trace in expected.items():
            # Other rows in the batch change a score's last digits.
            close = {
                key: pytest.approx(getattr(trace, key), abs=1e-3) for key in ("scores", "recall")
            }
            assert found[name] == replace(trace, **close)


def test_accelerate_is_refused(audit, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(FarlError, match=r"without accelerate.*poison_processes"):
        audit.poison(tmp_path)
