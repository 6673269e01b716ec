"""`AttributionCallback`, on stock trainers."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from farl_core import FarlError
from farl_core.question_sets import load_questions
from farl_trl import AttributionCallback
from tests.support.tiny import R1_TEMPLATE, save_tiny_model, tiny_model, tiny_tokenizer
from tests.support.training import QUESTIONS, TOKENIZER, assert_same, logged, varied_reward, weights

QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
TWO_STEPS = QUIET | {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
TEXTS = Dataset.from_dict({"text": [each.text for each in QUESTIONS]})


class Logger(TrainerCallback):
    def __init__(self):
        self.logs = {}

    def on_log(self, args, state, control, logs, **_):
        self.logs |= logs


def sft(model, folder, lora=None, eval_dataset=TEXTS, **settings):
    args = SFTConfig(str(folder), **TWO_STEPS | {"learning_rate": 1e-2} | settings)
    return SFTTrainer(str(model), args, None, TEXTS, eval_dataset, peft_config=lora)


def sft_with_lora_in_bf16(model, folder):
    torch.manual_seed(0)
    return sft(model, folder, LoraConfig(target_modules="all-linear", lora_dropout=0.3), bf16=True)


def grpo(model, folder):
    sizes = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 4}
    args = GRPOConfig(str(folder), learning_rate=1e-2, **TWO_STEPS | sizes)
    prompts = TEXTS.rename_column("text", "prompt")
    return GRPOTrainer(str(model), varied_reward, args, prompts, prompts.take(2))


def test_it_logs_what_the_audit_finds_on_the_checkpoint(demo_model, farl, summary, tmp_path):
    base = shutil.copytree(demo_model("reasoner"), tmp_path / "base")
    saving = {"save_strategy": "steps", "max_steps": 1, "learning_rate": 3e-4}
    trainer = sft(base, tmp_path / "out", **saving)
    trainer.add_callback(logger := Logger())
    questions = load_questions("chains", "train", 16)
    trainer.add_callback(AttributionCallback(trainer, questions, max_tokens=128))
    trainer.train()

    farl("audit", tmp_path / "out/checkpoint-1", tmp_path / "audit", "--no-poison")
    audited = summary(tmp_path / "audit")
    assert 4 < audited["eligible"] == logger.logs["eval_rpsr_eligible"]
    for name in ("rpsr", "needs_thought", "acc_no_cot"):
        assert logged(trainer, f"eval_{name}")[-1] == logger.logs[f"eval_{name}"] == audited[name]
        assert audited[name] > 0


@pytest.mark.parametrize("build", [sft, sft_with_lora_in_bf16, grpo])
def test_the_training_is_the_same_with_and_without_it(tmp_path, build):
    model = save_tiny_model(tmp_path / "model", attention_dropout=0.2)
    plain = build(model, tmp_path / "plain")
    plain.train()
    watched = build(model, tmp_path / "watched")
    watched.add_callback(AttributionCallback(watched, QUESTIONS[:2], max_tokens=4))
    watched.train()
    assert_same(weights(watched.model), weights(plain.model))
    assert logged(watched, "eval_loss") == logged(plain, "eval_loss")
    history = watched.state.log_history
    assert [entry["step"] for entry in history if "eval_acc_no_cot" in entry] == [0, 1, 2]
    # The model is random. With nothing eligible a rate is absent, never 0.
    assert logged(watched, "eval_rpsr_eligible") == [0, 0, 0]
    assert logged(watched, "eval_rpsr") == logged(watched, "eval_needs_thought") == []


def test_it_leaves_each_modules_mode_and_the_generators(tmp_path):
    def draw(*_):
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    model, modes = tiny_model().train(), []
    model.model.layers[0].eval()
    model.register_forward_pre_hook(lambda module, _: modes.append((module.training, draw())))
    args = TrainingArguments(str(tmp_path), **QUIET)
    trainer = Trainer(model, args, processing_class=tiny_tokenizer())
    seed()
    AttributionCallback(trainer, QUESTIONS[:1], max_tokens=2).measure()
    after = draw()
    seed()
    assert after == draw()
    assert {training for training, _ in modes} == {False}
    assert [layer.training for layer in model.model.layers] == [False, True]


def test_several_evaluation_sets_get_one_measurement(model, tmp_path):
    trainer = sft(model, tmp_path, eval_dataset={"a": TEXTS, "b": TEXTS})
    trainer.add_callback(AttributionCallback(trainer, QUESTIONS[:1], max_tokens=2))
    assert "eval_acc_no_cot" in trainer.evaluate()
    assert len(logged(trainer, "eval_acc_no_cot")) == 1


def test_an_evaluation_at_the_start_is_the_only_measurement_of_step_0(model, tmp_path):
    trainer = sft(model, tmp_path, eval_on_start=True, max_steps=1)
    trainer.add_callback(AttributionCallback(trainer, QUESTIONS[:1], max_tokens=2))
    trainer.train()
    assert len(logged(trainer, "eval_acc_no_cot")) == 2


def test_it_asks_with_the_template_variables_of_a_stock_trainer(tmp_path):
    model = save_tiny_model(tmp_path / "model", "{{ effort }}" + R1_TEMPLATE)
    trainer, seen = grpo(model, tmp_path / "out"), []
    trainer.args.chat_template_kwargs = {"effort": "low"}
    embeddings = trainer.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, ids: seen.append(TOKENIZER.decode(ids[0][0])))
    AttributionCallback(trainer, QUESTIONS[:1], max_tokens=2).measure()
    assert any("low<s><|user|>" in text for text in seen)


def test_what_cannot_work_is_named_before_training(tmp_path, caplog):
    trainer = Trainer(tiny_model(), TrainingArguments(str(tmp_path), **QUIET))
    with pytest.raises(FarlError, match="no tokenizer"):
        AttributionCallback(trainer, QUESTIONS)
    trainer.processing_class = tiny_tokenizer()
    with pytest.raises(FarlError, match="load_questions"):
        AttributionCallback(trainer, "mathlogic")
    with pytest.raises(FarlError, match="share an id"):
        AttributionCallback(trainer, [QUESTIONS[0], replace(QUESTIONS[1], id=QUESTIONS[0].id)])
    with pytest.raises(FarlError, match="Did you mean 'max_tokens'"):
        AttributionCallback(trainer, QUESTIONS, max_token=9)
    AttributionCallback(trainer, QUESTIONS).on_train_begin(
        trainer.args, TrainerState(global_step=1)
    )
    assert "eval_strategy='steps'" in caplog.text
    trainer.is_fsdp_enabled = True
    with pytest.raises(FarlError, match="whole model on each process"):
        AttributionCallback(trainer, QUESTIONS)
