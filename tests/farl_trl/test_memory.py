"""The script's plan for a GPU's memory, against sums done by hand."""

import pytest
import torch
from transformers import TrainingArguments

from farl_core import FarlError
from farl_trl import arguments
from farl_trl.startup import check_fits
from farl_trl.train import main

LLAMA, GPU = 8_000_000_000, 80_000_000_000


def config(**given):
    given = {"output_dir": "out", "use_cpu": True, "use_vllm": True} | given
    return arguments.rl_config(given, questions=1353, validates=False)


def test_8b_needs_sharding_or_an_adapter(monkeypatch):
    args = config(vllm_enable_sleep_mode=True)
    with pytest.raises(FarlError, match=r"160 GB on each GPU.*fsdp2\.yaml"):
        check_fits(args, LLAMA, True, GPU)  # 8 x (4 + 8 + 4 + 4)
    check_fits(args, LLAMA, False, GPU)
    with pytest.raises(FarlError, match=r"may use 12 GB.*takes 16"):
        check_fits(args, LLAMA, False, GPU // 2)

    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setattr(TrainingArguments, "world_size", 4)
    check_fits(args, LLAMA, True, GPU)
    monkeypatch.setattr(TrainingArguments, "world_size", 2)
    with pytest.raises(FarlError, match="88 GB"):
        check_fits(args, LLAMA, True, GPU)  # 8 x 16 / 2, and vLLM's 24


def test_without_a_recipe_vllm_sleeps_and_fsdp_shards_the_gradients(monkeypatch):
    assert not config().accelerator_config.gradient_accumulation_kwargs
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setattr(arguments, "default_device", lambda: torch.device("cuda"))
    args = config(use_cpu=False)
    assert args.vllm_enable_sleep_mode
    assert args.accelerator_config.gradient_accumulation_kwargs == {"sync_each_batch": True}


def test_the_script_refuses_before_it_writes(model, tmp_path, monkeypatch):
    monkeypatch.setattr("farl_trl.train.gpu_memory", lambda device: 1000)
    with pytest.raises(FarlError, match="--use-peft"):
        main(f"--model_name_or_path {model} --output_dir {tmp_path} --questions chains".split())
    assert not any(tmp_path.iterdir())
