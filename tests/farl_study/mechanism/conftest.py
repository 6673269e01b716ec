"""A planted audit of a real, random model, so that every command has weights to look into."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from farl_core.prompting.prompts import Prompter
from farl_models.auditing.setup import describe_model
from farl_models.loading import ModelSource
from farl_study import report
from farl_study.cli import app
from farl_study.results.groups import summarize_run
from tests.support.runs import DESIGN, Planted, write_run
from tests.support.tiny import save_tiny_model, tiny_tokenizer

# Even questions are in the first block and odd ones in the second. Each has both outcomes.
MIXED = Planted(size=24, cued=range(10), poisoned=range(12))


def thought(question, condition):
    return f"Read {question.text}\n\nWeigh the {condition} case.\n\nRead it again.\nNow decide."


def save_adapter(folder, base, seed):
    lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.save_pretrained(folder)
    return folder


@pytest.fixture
def farl():
    return lambda *words: app([str(word) for word in words], standalone_mode=False)


@pytest.fixture
def without_report(monkeypatch):
    """Drawing the report takes longer than any of these analyses."""
    monkeypatch.setattr(report, "write_report", summarize_run)


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("mechanism") / "model")


@pytest.fixture
def audit(tmp_path, saved_model):
    """Writes a run. Each block has another random adapter, and so has the model with `adapter`."""
    base = shutil.copytree(saved_model, tmp_path / "model")

    def write(name="run", sets=None, adapter=False, model=base, **changes):
        audited = save_adapter(tmp_path / f"{name}-adapter", base, seed=1) if adapter else model
        sample = Prompter(tiny_tokenizer(), DESIGN.prompt_format).sample()
        changes = {"thought": thought, "sample_prompt": sample} | changes
        run = write_run(tmp_path / name, sets or {"chains": MIXED}, **changes)
        object.__setattr__(run.settings, "model", describe_model(ModelSource.find(str(audited))))
        run.save_settings()
        for label in filter(run.poison, run.settings.sets):
            for seed, adapter in enumerate(run.poison(label).block_adapters(), start=2):
                save_adapter(adapter.folder, model, seed)
        return run

    return write
