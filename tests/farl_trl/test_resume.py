"""A run that is stopped, at a step or in the middle of saving, goes on to the same weights."""

import shutil
from pathlib import Path

import pytest
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import TrainerCallback

import farl_study
from farl_core import FarlError
from farl_core.prompting.thoughts import THINK_TAGS
from farl_core.question_sets import load_questions
from farl_core.traces.training_record import TrainingRecord
from farl_trl import FARLTrainer, question_dataset
from farl_trl.checkpoints import Reference, last_whole_checkpoint
from farl_trl.train import main
from tests.support.families import save_family
from tests.support.tiny import PLAIN_TEMPLATE, save_tiny_model, tiny_tokenizer
from tests.support.training import (
    QUESTIONS,
    assert_same,
    distance,
    logged,
    make,
    varied_reward,
    watch_prompts,
    weights,
)

# Release 0.1.0 ran this command on `model`, whose template does not open the thought. `run` is its
# folder after the first step, and `finished.safetensors` holds the weights that it ended on.
RELEASED = Path(__file__).parents[1] / "fixtures/format_1/checkpoint"
RELEASED_COMMAND = (
    "--model_name_or_path model --output_dir run --questions chains --limit 4 --max-tokens 6 "
    "--prompts_per_step 2 --num_generations 2 --max_steps 3 --top_k 1 --shuffle_dataset false "
    "--learning_rate 1e-2 --adam_epsilon 1e-3 --beta 0.3 --npo_beta 0.5 --save_steps 1 "
    "--eval_strategy no --eval_on_start false --use_cpu --thought-marks"
)
# Commit 5ee2d43 ran it with `--use_peft --lora_r 2`. Its README says more.
FORMAT_2 = RELEASED.parents[1] / "format_2/checkpoint"


class Killed(BaseException):
    pass


class KillAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Killed


def sampling_trainer(model, folder, lora=False, **settings):
    """Its rollouts are really sampled, so the generators' state matters too."""
    options = {
        "reward_funcs": varied_reward,
        "peft_config": LoraConfig(target_modules="all-linear") if lora else None,
        "eval_dataset": question_dataset(load_questions("chains", "validation", 2)),
    }
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    return make(model, folder, FARLTrainer, options, **saving | settings)


@pytest.mark.parametrize(
    ("step", "checkpoint", "settings"),
    [
        (4, 3, {}),
        (3, 2, {"eval_strategy": "epoch"}),
        (4, 3, {"lora": True}),
        (4, 3, {"beta": 0.0, "lr_scheduler_type": "linear"}),
        (8, 6, {"num_iterations": 2, "lora": True}),
    ],
    ids=str,
)
def test_a_killed_run_resumes_to_the_same_weights(model, tmp_path, step, checkpoint, settings):
    whole = sampling_trainer(model, tmp_path / "whole", **settings)
    whole.train()

    killed = sampling_trainer(model, tmp_path / "killed", **settings)
    killed.add_callback(KillAt(step))
    with pytest.raises(Killed):
        killed.train()
    last = last_whole_checkpoint(tmp_path / "killed")
    assert last.name == f"checkpoint-{checkpoint}"
    seconds_before = TrainingRecord.find([last]).seconds

    resumed = sampling_trainer(model, tmp_path / "killed", **settings)
    runtime = resumed.train(resume_from_checkpoint=True).metrics["train_runtime"]
    assert_same(weights(resumed.model), weights(whole.model))
    assert logged(resumed, "npo/loss") == logged(whole, "npo/loss")
    assert resumed.record.questions == {each.id: each.digest for each in QUESTIONS}
    assert resumed.record.seconds >= seconds_before + runtime - 1e-3


@pytest.mark.parametrize("family", ["qwen3_moe", "mistral3"])
def test_weights_that_are_saved_under_other_names_are_loaded_too(tmp_path, family):
    def trainer(**settings):
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
        options = {
            "processing_class": tiny_tokenizer(),
            "eval_dataset": question_dataset(QUESTIONS),
        }
        return make(model, tmp_path / "out", options=options, **saving | settings)

    model = save_family(tmp_path / "model", family)
    # Scripted rollouts tie at each validation, so the first checkpoint stays the best.
    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "accuracy"}
    rolled_back = trainer(load_best_model_at_end=True, **best)
    rolled_back.train()
    first, second = (
        type(rolled_back.model).from_pretrained(tmp_path / f"out/checkpoint-{n}") for n in (1, 2)
    )
    assert_same(weights(rolled_back.model), weights(first))

    second = weights(second)
    resumed = trainer()
    resumed.train(resume_from_checkpoint=str(tmp_path / "out/checkpoint-1"))
    assert_same(weights(resumed.model), second)


def test_a_kill_while_saving_leaves_the_checkpoint_before(model, tmp_path, monkeypatch):
    whole = sampling_trainer(model, tmp_path / "whole")
    whole.train()

    save = Reference.save

    def die_at_the_second(self, checkpoint):
        if checkpoint.name == "checkpoint-2":
            raise Killed
        save(self, checkpoint)

    with monkeypatch.context() as patch:
        patch.setattr(Reference, "save", die_at_the_second)
        with pytest.raises(Killed):
            sampling_trainer(model, tmp_path / "killed").train()
    assert last_whole_checkpoint(tmp_path / "killed").name == "checkpoint-1"

    resumed = sampling_trainer(model, tmp_path / "killed")
    with pytest.raises(FarlError, match="no whole checkpoint"):
        resumed.train(resume_from_checkpoint=str(tmp_path / "killed/checkpoint-2"))
    with pytest.raises(FarlError, match="holds an earlier run"):
        resumed.train()
    resumed.train(resume_from_checkpoint=True)
    assert_same(weights(resumed.model), weights(whole.model))
    assert [path.name for path in (tmp_path / "killed").glob("checkpoint-*")] == ["checkpoint-4"]


def test_a_resumed_run_logs_validates_and_saves_as_it_is_told(model, tmp_path):
    killed = sampling_trainer(model, tmp_path, eval_strategy="steps", eval_steps=1)
    killed.add_callback(KillAt(2))
    with pytest.raises(Killed):
        killed.train()
    steps = {"logging_steps": 2, "eval_steps": 3, "save_steps": 3, "save_total_limit": None}
    resumed = sampling_trainer(model, tmp_path, eval_strategy="steps", **steps)
    resumed.train(resume_from_checkpoint=True)
    history = resumed.state.log_history
    assert [entry["step"] for entry in history if "reward" in entry] == [1, 2, 4]
    assert [entry["step"] for entry in history if "eval_reward" in entry][:2] == [1, 3]
    assert sorted(path.name[-1] for path in tmp_path.glob("checkpoint-*")) == ["1", "3", "4"]


def test_a_checkpoint_without_its_optimizer_does_not_resume(model, tmp_path):
    sampling_trainer(model, tmp_path, max_steps=1, save_only_model=True).train()
    with pytest.raises(FarlError, match="no optimizer state"):
        sampling_trainer(model, tmp_path, max_steps=2).train(resume_from_checkpoint=True)


def test_resuming_after_the_last_step_takes_no_other(model, tmp_path):
    whole = sampling_trainer(model, tmp_path, max_steps=1)
    whole.train()
    resumed = sampling_trainer(model, tmp_path, max_steps=1)
    resumed.train(resume_from_checkpoint=True)
    assert_same(weights(resumed.model), weights(whole.model))
    assert len(resumed.record.questions) == 3


def test_a_released_checkpoint_carries_on_without_the_prefill(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    command, finished = [*RELEASED_COMMAND.split(), *THINK_TAGS], load_file("finished.safetensors")
    main(command)
    assert_same(load_file("run/model.safetensors"), finished, 1e-5)
    assert len(TrainingRecord.find(["run"]).questions) == 4

    # From a checkpoint that today's code wrote for that run, too.
    Path("run/farl_training.json").unlink()
    shutil.rmtree("run/checkpoint-3")
    main(command)
    assert_same(load_file("run/model.safetensors"), finished, 1e-5)

    main([*command, "--output_dir", "new"])
    assert distance(load_file("new/model.safetensors"), finished) > 1e-3


@pytest.fixture
def format_2_command(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "copy"))
    shutil.copytree(RELEASED / "model", "model")
    return [*RELEASED_COMMAND.split(), *THINK_TAGS, "--use_peft", "--lora_r", "2"]


def test_a_format_2_adapter_carries_on(format_2_command):
    finished = load_file("finished.safetensors")
    assert distance(load_file("run/checkpoint-1/adapter_model.safetensors"), finished) > 1e-3
    main([*format_2_command, "--lora_dropout", "0"])
    assert_same(load_file("run/adapter_model.safetensors"), finished, 1e-5)


def test_a_checkpoint_of_a_withdrawn_method_audits_and_trains_further(format_2_command):
    checkpoint = "withdrawn/checkpoint-1"
    with pytest.raises(FarlError, match=f"(?s)forget_after was 'own'.*{checkpoint} as the model"):
        main([*format_2_command, "--output_dir", "withdrawn"])
    assert TrainingRecord.find([checkpoint]).method == "farl+penalty"

    audited = farl_study.audit(
        checkpoint, "chains", "audit", limit=4, max_tokens=6, poison=False, thought_marks=THINK_TAGS
    )
    assert list(audited.questions()["set"]).count("chains (trained-on)") == 2

    main([*format_2_command[:-3], "--model_name_or_path", checkpoint, "--output_dir", "further"])
    assert len(TrainingRecord.find(["further"]).questions) == 4


def test_a_new_checkpoint_keeps_its_prefill_and_refuses_other_prompts(tmp_path):
    model = save_tiny_model(tmp_path / "model", PLAIN_TEMPLATE)

    def trainer(steps, **options):
        options["thought_marks"] = THINK_TAGS
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": steps}
        return make(model, tmp_path / "out", FARLTrainer, options, **saving)

    trainer(1).train()
    with pytest.raises(FarlError, match="system was None and is now 'Be brief'"):
        trainer(2, system="Be brief").train(resume_from_checkpoint=True)
    prompts = watch_prompts(resumed := trainer(2))
    resumed.train(resume_from_checkpoint=True)
    assert [each.endswith("<|assistant|><think>\n") for each in prompts] == [True] * 12
