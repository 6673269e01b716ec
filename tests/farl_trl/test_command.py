"""train.py, in this process."""

import json
import shutil
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Model, TrainingArguments
from trl.generation.vllm_generation import validate_lora_for_vllm_sync

from farl_core import FarlError
from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.protocol.options import PromptOptions
from farl_core.question_sets import QuestionOptions, load_questions
from farl_core.traces.storage import claim_folder
from farl_core.traces.training_record import TrainingRecord
from farl_trl import arguments
from farl_trl.algorithm import Algorithm
from farl_trl.checkpoints import RecordingTrainer
from farl_trl.train import _load_questions, _lora_config, main
from tests.support.families import family_model, save_family
from tests.support.tiny import R1_TEMPLATE, save_tiny_model, tiny_tokenizer
from tests.support.training import TOKENIZER, assert_same

SMALL = "--questions chains --limit 4 --max-tokens 4 --num_generations 2 --max_steps 2"
RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.yaml"))


def run(model, folder, flags=""):
    places = ["--model_name_or_path", str(model), "--output_dir", str(folder)]
    main([*places, *SMALL.split(), "--use_cpu", *flags.split()])
    return json.loads((folder / "trainer_state.json").read_text())["log_history"]


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("farl", {"reward", "eval_accuracy", "npo/loss", "npo/grad_norm", "grad_norm"}),
        ("sham", {"reward", "eval_accuracy", "npo/loss", "unfinished"}),
        ("grpo", {"reward", "eval_accuracy", "recall_probability"}),
        ("sft", {"train_loss", "eval_loss"}),
    ],
)
def test_each_method_leaves_a_model_its_record_and_its_log(model, tmp_path, method, keys):
    history = run(model, tmp_path, f"--method {method} --hub_token hf_secret")
    assert keys <= {key for entry in history for key in entry}
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        record = TrainingRecord.find([folder])
        assert (record.method, record.base_model, record.step) == (method, str(model), 2)
        assert set(record.questions) == {each.id for each in load_questions("chains", limit=4)}
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    loader = AutoPeftModelForCausalLM if method == "sft" else AutoModelForCausalLM
    loader.from_pretrained(tmp_path)
    with pytest.raises(FarlError, match="already holds a trained model"):
        run(model, tmp_path, f"--method {method}")


@pytest.mark.parametrize("flags", ["", "--use_peft", "--method sft"])
def test_no_model_asks_for_hub_kernels_unless_the_user_does(model, tmp_path, monkeypatch, flags):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", asked := Mock())
    monkeypatch.setattr(RecordingTrainer, "train", lambda *_, **__: None)
    run(model, tmp_path / "out", flags)
    loaded = 1 if flags else 2  # Without an adapter, the reference is a second model.
    assert [call.args[0] for call in asked.call_args_list] == [False] * loaded
    if "sft" not in flags:
        run(model, tmp_path / "asked", flags + ' --model_init_kwargs {"use_kernels":true}')
        assert [call.args[0] for call in asked.call_args_list[loaded:]] == [True] * loaded


@pytest.mark.parametrize("method", ["farl", "sft"])
def test_the_users_prompt_is_trained_on_and_stored(tmp_path, monkeypatch, caplog, method):
    model = save_tiny_model(tmp_path / "model", "{{ effort }}" + R1_TEMPLATE)
    seen, forward = set(), Qwen3Model.forward

    def spy(module, input_ids, **options):
        seen.update(TOKENIZER.decode(row).replace("</s>", "") for row in input_ids)
        return forward(module, input_ids, **options)

    monkeypatch.setattr(Qwen3Model, "forward", spy)
    flags = '--prompt Frage:{question} --stem Antwort: --chat-template-kwargs {"effort":"low"}'
    run(model, tmp_path / "out", f"{flags} --method {method} --eval_rpsr --max_steps 1")
    prompts = [text for text in seen if "mod" in text and "<|user|>" in text]
    assert all("low<s><|user|>Frage:" in text for text in prompts)
    assert any("<think>\n\n</think>\n\nAntwort:" in text for text in prompts)
    assert not any("The correct answer" in text for text in seen)
    assert "chat_template_kwargs" not in caplog.text
    stored = json.loads((tmp_path / "out/farl_prompt.json").read_text())
    assert stored["wording"] == {"prompt": "Frage:{question}", "stem": "Antwort:"}
    assert stored["chat"]["kwargs"] == {"effort": "low"}


def test_the_conclusion_reward_is_a_flag(model, tmp_path):
    history = run(model, tmp_path, "--method grpo --reward conclusion")
    rewards = {key for entry in history for key in entry if key.endswith("_reward/mean")}
    assert rewards == {"rewards/conclusion_reward/mean"}


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_moe", "gpt_oss", "nemotron_h", "mistral3"])
def test_lora_trains_the_language_model_of_each_family(tmp_path, family):
    model = save_family(tmp_path / "model", family)
    run(model, tmp_path / "out", "--use_peft --lora_r 2 --max_steps 1 --eval_on_start false")
    adapter = load_file(tmp_path / "out/adapter_model.safetensors")
    trained = [name for name, weight in adapter.items() if "lora_B" in name]
    assert all(adapter[name].any() for name in trained)
    assert any("q_proj" in name for name in trained)
    assert any(".experts." in name for name in trained) == (
        family not in ("nemotron_h", "mistral3")
    )
    assert not any(part in name for name in trained for part in ("vision", "projector", "router"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_that_vllm_cannot_be_handed_stay_frozen_and_the_log_says_so(family, caplog):
    caplog.set_level("INFO", "farl_trl")
    model = family_model(family)
    lora = _lora_config(model, arguments.model_config({"use_peft": True}), uses_vllm=True)
    assert validate_lora_for_vllm_sync(get_peft_model(model, lora)).target_modules
    assert "experts stay frozen" in caplog.text


def test_a_quantised_checkpoint_never_reaches_colocated_vllm(model, tmp_path, monkeypatch):
    folder = shutil.copytree(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(FarlError, match=r"quantised checkpoint.*--use-vllm false"):
        run(folder, tmp_path / "out", "--use_vllm")
    assert not (tmp_path / "out").exists()

    monkeypatch.setattr(arguments, "find_spec", lambda name: name)
    monkeypatch.setattr(arguments, "default_device", lambda: torch.device("cuda"))
    configs = (arguments.rl_config({"output_dir": "o"}, 99, False, each) for each in (False, True))
    assert [each.use_vllm for each in configs] == [True, False]


@pytest.mark.parametrize("batch", [1, 4])
def test_the_sft_loss_is_the_answers_mean_cross_entropy(model, tmp_path, batch):
    sizes = f"--per_device_train_batch_size {batch} --gradient_accumulation_steps {4 // batch}"
    history = run(model, tmp_path, f"--method sft --logging_steps 1 {sizes}")
    prompter = Prompter(tiny_tokenizer(), PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)))
    base, losses = AutoModelForCausalLM.from_pretrained(model), []
    for question in load_questions("chains", limit=4):
        context, answer = prompter.recall_example(question, question.answer)
        labels = torch.tensor([[-100] * len(context) + answer])
        losses.append(base(torch.tensor([context + answer]), labels=labels).loss.item())
    assert history[0]["loss"] == pytest.approx(sum(losses) / 4, rel=1e-4)
    adapter = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], history[0]["learning_rate"]) == (64, 16, 5e-5)


def test_an_adapter_trains_on_and_its_questions_stay_out_of_validation(model, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    run(model, first, "--method sft --split validation --learning_rate 1e-2")
    history = run(first, second)
    assert not any("eval_accuracy" in entry for entry in history)
    assert len(TrainingRecord.find([second]).questions) == 8
    assert not (second / "ref").exists()
    before, after = (load_file(each / "adapter_model.safetensors") for each in (first, second))
    assert_same(after, before, 1e-5)
    assert any(not torch.equal(after[name], before[name]) for name in before)
    with pytest.raises(FarlError, match="Leave out --lora_r"):
        run(first, tmp_path / "third", "--lora_r 4")


def test_the_same_command_resumes_and_another_is_refused(model, tmp_path, monkeypatch):
    flags = "--save_steps 1 --learning_rate 1e-2"
    whole = run(model, tmp_path / "whole", flags)
    forget = Algorithm.forget

    def die_at_the_second(algorithm, args):
        if algorithm._trainer.state.global_step == 2:
            raise KeyboardInterrupt
        forget(algorithm, args)

    with monkeypatch.context() as patch:
        patch.setattr(Algorithm, "forget", die_at_the_second)
        with pytest.raises(KeyboardInterrupt):
            run(model, tmp_path / "killed", flags)
    with pytest.raises(FarlError, match="npo_beta was None and is now"):
        run(model, tmp_path / "killed", f"{flags} --npo_beta 1")
    resumed = run(model, tmp_path / "killed", flags)
    assert [entry["step"] for entry in resumed] == [entry["step"] for entry in whole]
    assert_same(*(load_file(tmp_path / each / "model.safetensors") for each in ("killed", "whole")))


@pytest.mark.parametrize("flags", ["--method sft", "--use_peft"])
def test_an_upload_holds_the_record_and_no_token(model, tmp_path, monkeypatch, flags):
    uploads = []

    def upload_folder(folder_path, **_):
        files = [path for path in Path(folder_path).iterdir() if path.is_file()]
        uploads.append({path.name: path.read_bytes() for path in files})

    def create_repo(name, **_):
        return SimpleNamespace(repo_id=name)

    hub = SimpleNamespace(create_repo=create_repo, upload_folder=upload_folder)
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    flags += " --push_to_hub --hub_token hf_secret --save_steps 1"
    with pytest.raises(FarlError, match="--hub-strategy end"):
        run(model, tmp_path, f"{flags} --hub_strategy every_save")
    run(model, tmp_path, flags)
    (files,) = uploads
    assert {"farl_training.json", "adapter_model.safetensors"} <= set(files)
    assert "training_args.bin" not in files
    assert not any(b"hf_secret" in content for content in files.values())


@pytest.mark.parametrize("method", ["farl", "sft"])
def test_one_process_on_several_gpus_is_refused(model, tmp_path, monkeypatch, method):
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    with pytest.raises(FarlError, match="CUDA_VISIBLE_DEVICES"):
        run(model, tmp_path, f"--method {method}")
    assert not any(tmp_path.iterdir())


def test_questions_are_named_as_in_an_audit(model, tmp_path, caplog):
    file = tmp_path / "mine.csv"
    file.write_text("question,A,B,answer\nSky?,red,blue,B\nGrass?,green,red,A\n")
    questions = f"--questions chains:train,chains:test,{file}"
    history = run(model, tmp_path / "out", f"--method sft {questions}")
    trained = set(TrainingRecord.find([tmp_path / "out"]).questions)
    named = {each.id for split in ("train", "test") for each in load_questions("chains", split, 4)}
    assert named < trained
    assert len(trained) == 10
    assert any("eval_loss" in entry for entry in history)
    assert "without validation" not in caplog.text


def test_a_hub_dataset_is_validated_on_its_own_split(monkeypatch):
    asked = []

    def load(source, split, limit, columns, answer_format):
        asked.append((source, split, limit, columns))
        return load_questions("chains", split, limit)

    monkeypatch.setattr("farl_core.question_sets.load_questions", load)
    options = QuestionOptions(questions="chains:test, me/set", limit=2, columns={"answer": "y"})
    _load_questions(options, None)
    assert asked[2:] == [
        ("chains", "validation", 2, None),
        ("me/set", "validation", 2, {"answer": "y"}),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--limit some", "--limit is 'some'"),
        ("--max-tokens 0", "max_completion_length must be above 0"),
        ("--max_tokens 2000", "--max-completion-length"),
        ("--answer-format letter", "--answer-format describe a file"),
    ],
)
def test_bad_shared_flags_are_refused_and_spelt_as_flags(model, tmp_path, flags, message):
    with pytest.raises(FarlError, match=message):
        run(model, tmp_path, flags)


def test_the_help_gives_the_audits_words_for_shared_flags(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    shown = "".join(capsys.readouterr().out.split())
    for shared in (*fields(QuestionOptions), *fields(PromptOptions)):
        if shared.name != "chat_template_kwargs":  # This flag is TRL's.
            assert "".join(shared.metadata["help"].split()) in shown
    assert "(default:mathlogic)" in shown


def test_a_folder_in_use_or_with_other_files_is_left_alone(model, tmp_path):
    with claim_folder(tmp_path, "marker"), pytest.raises(FarlError, match="in use"):
        run(model, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FarlError, match="already holds something else"):
        run(model, tmp_path)


def test_flags_override_a_config_file(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("model_name_or_path: m\noutput_dir: o\nlearning_rate: 2e-6\nmax_tokens: 9\n")
    given = arguments.parse([f"--config={file}", "--output_dir", "other"])
    assert given == {
        "model_name_or_path": "m",
        "output_dir": "other",
        "learning_rate": 2e-6,
        "max_completion_length": 9,
    }
    for flag in ("--max-tokens", "--max_completion_length"):
        assert arguments.parse(["--config", str(file), flag, "5"])["max_completion_length"] == 5
    file.write_text("model_name_or_path: m\noutput_dir: o\nlearning_rat: 1\n")
    with pytest.raises(FarlError, match="learning_rat"):
        arguments.parse(["--config", str(file)])


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_keeps_the_papers_batch(recipe):
    given = arguments.parse(["--config", str(recipe), "--output_dir", "out", "--use_cpu"])
    args = arguments.rl_config(given, questions=1353, validates=True)
    assert (args.generation_batch_size, args.steps_per_batch, args.method) == (256, 1, "farl")
