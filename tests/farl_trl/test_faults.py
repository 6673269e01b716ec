"""Ordinary faults end in a message, and cost neither a key nor a checkpoint."""

import os
import sys
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from farl_core import FarlError
from farl_core.protocol.options import PromptOptions
from farl_trl import FARLTrainer, arguments
from farl_trl.algorithm import Algorithm
from farl_trl.checkpoints import last_whole_checkpoint
from farl_trl.train import run_script
from tests.support.disk import files_of_at_most
from tests.support.training import make, replying

SAVING = {"save_strategy": "steps", "save_steps": 1}
PLACES = "model_name_or_path: m\noutput_dir: o\n"


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(model, tmp_path):
    make(model, tmp_path, max_steps=1, **SAVING).train()
    trainer = make(model, tmp_path, max_steps=2, **SAVING)
    weights = (model / "model.safetensors").stat().st_size
    # The weights fail in safetensors, and the optimizer's state, twice their size, in torch.
    for size in (weights // 2, weights * 3 // 2):
        with (
            pytest.raises(FarlError, match=r"(?s)Could not write.*make room"),
            files_of_at_most(size),
        ):
            trainer.train(resume_from_checkpoint=True)
        assert last_whole_checkpoint(tmp_path).name == "checkpoint-1"
    trainer.train(resume_from_checkpoint=True)
    assert last_whole_checkpoint(tmp_path).name == "checkpoint-2"


def test_ctrl_c_says_how_to_carry_on(model, tmp_path, monkeypatch, caplog):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Algorithm, "on_train_begin", interrupt)
    flags = f"--model_name_or_path {model} --output_dir {tmp_path} --questions chains --limit 4"
    with pytest.raises(SystemExit, match="130"):
        run_script([*flags.split(), "--max-tokens", "4"])
    assert "Stopped. The same command carries on" in caplog.text


def test_a_truncated_adapter_is_named(model, tmp_path):
    options = {"peft_config": LoraConfig(target_modules="all-linear")}
    make(model, tmp_path / "lora", options=options).save_model()
    os.truncate(tmp_path / "lora/adapter_model.safetensors", 500)
    flags = f"--model_name_or_path {tmp_path}/lora --output_dir {tmp_path}/out --questions chains"
    with pytest.raises(SystemExit, match="damaged"):
        run_script(flags.split())


def test_a_kill_while_saving_leaves_no_token(model, tmp_path, monkeypatch):
    keys = {"hub_token": "hf_secret", "model_init_kwargs": {"token": "hf_secret"}}
    trainer = make(model, tmp_path, **SAVING | keys)
    monkeypatch.setattr(FARLTrainer, "complete_saved_model", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        trainer.train()
    assert (tmp_path / "checkpoint-1/training_args.bin").exists()
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert trainer.args.hub_token == "hf_secret"


def test_resuming_notices_other_numerics(model, tmp_path):
    def trainer(**settings):
        options = {"peft_config": LoraConfig(target_modules="all-linear")}
        return make(model, tmp_path, options=options, max_steps=1, **SAVING | settings)

    trainer().train()
    with pytest.raises(FarlError, match="dtype was 'float32' and is now 'bfloat16'"):
        trainer(model_init_kwargs={"dtype": "bfloat16"}).train(resume_from_checkpoint=True)
    with pytest.raises(FarlError, match="mixed_precision was 'no' and is now 'bf16'"):
        trainer(bf16=True).train(resume_from_checkpoint=True)
    # No quantiser runs on a CPU here, so the model only says that it is quantised.
    quantised = trainer()
    quantised.model.config.quantization_config = {"quant_method": "bitsandbytes"}
    quantised.set_up("farl", None, PromptOptions())
    with pytest.raises(FarlError, match=r"quantization was None and is now .*bitsandbytes"):
        quantised.train(resume_from_checkpoint=True)


@pytest.mark.parametrize(("reply", "warns"), [("Hm.", True), ("The correct answer is (A)", False)])
def test_a_batch_without_an_answer_is_warned_of(model, tmp_path, reply, warns):
    kind = replying(f"So.\n</think>\n\n{reply}</s>")
    trainer, warnings = make(model, tmp_path, kind, max_steps=1), []
    trainer._algorithm._warn = warnings.append
    trainer.train()
    assert any("gave a readable answer" in each for each in warnings) == warns


@pytest.mark.parametrize(("thought", "warns"), [("", True), ("So.", False)])
def test_a_batch_without_a_thought_is_warned_of(model, tmp_path, thought, warns):
    trainer, warnings = (
        make(model, tmp_path, replying(f"{thought}\n</think>\n\n(A)</s>"), max_steps=1),
        [],
    )
    trainer._algorithm._warn = warnings.append
    trainer.train()
    assert any("empty thought" in each for each in warnings) == warns


def read_recipe(folder, text):
    (folder / "recipe.yaml").write_text(PLACES + text)
    return arguments.parse(["--config", str(folder / "recipe.yaml")])


def test_a_recipe_may_list_its_questions_and_say_no(tmp_path):
    read = read_recipe(tmp_path, "questions: [mathlogic, 'chains:train']\nsave_strategy: no\n")
    assert (read["questions"], read["save_strategy"]) == ("mathlogic,chains:train", "no")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("accelerator_config:\n\tsplit_batches: true\n", r"(?s)indents with spaces.*line 4"),
        ("learning_rate: [1, 2]\n", r"learning_rate is \[1, 2\]"),
        ("learning_rate:\n", "learning_rate is empty"),
        ("learning_rat: 3\n", "learning_rat is no setting"),
        ("max_steps: 1.5\n", "max_steps is 1.5"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, text, message):
    with pytest.raises(FarlError, match=message):
        read_recipe(tmp_path, text)


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@settings(max_examples=30)
@given(st.dictionaries(st.sampled_from(sorted(arguments._TYPES)) | st.integers(), _VALUES))
def test_any_recipe_is_read_or_refused(tmp_path_factory, recipe):
    with suppress(FarlError, SystemExit):  # argparse exits with a message of its own.
        read = read_recipe(tmp_path_factory.getbasetemp(), yaml.safe_dump(recipe) if recipe else "")
        assert recipe.keys() <= read.keys()
