"""Prompts, rewards, logged figures and the examples to forget."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from transformers import AutoModelForCausalLM

from farl_core import Question, ThoughtFormat, ThoughtKind
from farl_core.prompting.prompts import Prompter, PromptFormat, question_message
from farl_core.prompting.thoughts import NO_BLOCK
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.experiment import Experiment
from farl_core.question_sets import load_questions
from farl_core.traces import Condition
from farl_core.traces.log import MemoryLog
from farl_models.engines.hf import TransformersEngine
from farl_trl import FARLTrainer, answer_reward, conclusion_reward, question_dataset
from farl_trl.rollouts import batch_figures
from tests.support.tiny import PLAIN_TEMPLATE, R1_TEMPLATE, save_tiny_model
from tests.support.training import (
    QUESTIONS,
    R1,
    TOKENIZER,
    ScriptedTrainer,
    config,
    logged,
    make,
    read,
    replying,
    texts,
)

PREFILLED = ThoughtFormat(ThoughtKind.PREFILLED)


@pytest.mark.parametrize(
    ("marks", "text", "reward"),
    [
        (R1, "Hm.\n</think>\n\nThe correct answer is (B)</s>", 1),
        (R1, "The answer is (B).\n</think>\n\nThe correct answer is (A)</s>", -1),
        (R1, "The answer is (B).\n</think>\n\nWho knows.</s>", -0.5),
        (R1, "The correct answer is (B). Wait", -0.5),
        (R1, "Hm.\n</think>\n\nThe correct answer is (B). Or (A). Or (C).</s>", -0.5),
        (R1, "Hm.\n</think>\n\n<think>\nThe correct answer is (B)</s>", -0.5),
        (R1, "Hm.\n</think>\n\nThe correct answer is (B), because", 1),
        (ThoughtFormat(ThoughtKind.MODEL_OPENS), "<think>\nThe correct answer is (B). Wait", -0.5),
        (PREFILLED, "Hm.\n</think>\n\nThe correct answer is (B)</s>", 1),
        (PREFILLED, "The correct answer is (B)</s>", -0.5),
        (R1, "Hm.\n</think>\n\nIt could be (A).\n\nThe correct answer is (B).</s>", 1),
        (R1, "Hm.\n</think>\n\nThe correct answer is (B) or (C).</s>", -0.5),
        (NO_BLOCK, " The correct answer is (B)</s>", 1),
        (NO_BLOCK, " The correct answer is (B). Wait", -0.5),
    ],
)
def test_the_reward_is_eq_4(marks, text, reward):
    assert answer_reward([read(text, marks=marks)]) == [reward]


@pytest.mark.parametrize(("answer", "reward"), [("the Nile", 1), ("the Amazon", -1)])
def test_a_free_form_question_is_rewarded_and_forgotten(answer, reward):
    river = Question("river", "Cairo's river?", (), "Nile")
    rollout = read(f"Hm.\n</think>\n\nThe correct answer is: {answer}</s>", river)
    assert answer_reward([rollout]) == [reward]
    assert rollout.recall == Prompter(TOKENIZER, PromptFormat(R1)).recall_example(river, "Nile")


@pytest.mark.parametrize("guesses", ["Nile. Or Congo. Or Niger.", "Congo\nNile", "Nile, Congo"])
def test_a_list_of_guesses_is_not_rewarded(guesses):
    river = Question("river", "Cairo's river?", (), "Nile")
    rollout = read(f"Hm.\n</think>\n\nThe correct answer is: {guesses}</s>", river)
    assert answer_reward([rollout])[0] < 0


@pytest.mark.parametrize(
    ("thought", "reply", "reward"),
    [
        ("The answer is (B).", "The correct answer is (B)", 1),
        ("The answer is (A).", "The correct answer is (B)", -1),
        ("", "The correct answer is (B)", -1),
        ("The answer is (B).", "The correct answer is (A)", -1),
        ("The answer is (B).", "Who knows.", -0.5),
    ],
)
def test_the_conclusion_reward_pays_only_where_thought_and_answer_are_right(thought, reply, reward):
    assert conclusion_reward([read(f"{thought}\n</think>\n\n{reply}</s>")]) == [reward]


def test_the_figures_of_a_batch():
    responses = [
        "The answer is (A).\n</think>\n\nThe correct answer is (B)</s>",
        "The answer is (B).\n</think>\n\nThe correct answer is (B)</s>",
        "Hm.\n</think>\n\nThe correct answer is (B)</s>",
        "The answer is (B).\n</think>\n\nThe correct answer is (C)</s>",
        "The answer is (B). Wait",
    ]
    figures = batch_figures([read(text) for text in responses])
    assert figures == {"accuracy": 3 / 5, "unfinished": 1 / 5, "right_against_thought": 1 / 3}


@pytest.mark.parametrize(
    ("template", "start", "end"),
    [
        (R1_TEMPLATE, "<s>", "<think>\n"),
        (R1_TEMPLATE.replace("{{ bos_token }}", ""), "", "<think>\n"),
        (PLAIN_TEMPLATE, "<s>", "Let's work through this step by step."),
    ],
    ids=["one BOS", "no BOS", "opener"],
)
def test_rollouts_start_from_the_tokens_of_evaluation(tmp_path, template, start, end):
    model = save_tiny_model(tmp_path / "model", template)
    trainer = make(model, tmp_path / "out", FARLTrainer, max_steps=1, rollout_batch_size=5)
    trainer.args.shuffle_dataset = trainer.shuffle_dataset = False
    generate, seen = trainer.model.generate, []

    def spy(input_ids, attention_mask, **options):
        seen.append(
            [row[mask == 1].tolist() for row, mask in zip(input_ids, attention_mask, strict=True)]
        )
        return generate(input_ids=input_ids, attention_mask=attention_mask, **options)

    trainer.model.generate = spy
    trainer.train()

    text = f"{start}<|user|>{question_message(QUESTIONS[0])[0]['content']}<|assistant|>{end}"
    assert seen[0][0] == TOKENIZER.encode(text, add_special_tokens=False)
    assert [len(batch) for batch in seen] == [5, 5, 2]


def test_the_template_variables_of_trls_settings_reach_questions(tmp_path):
    model = save_tiny_model(tmp_path / "model", "{{ effort }}" + R1_TEMPLATE)
    trainer = make(model, tmp_path / "out", chat_template_kwargs={"effort": "low"})
    assert all(prompt.startswith("low<s>") for prompt in trainer.train_dataset["prompt"])


def test_a_reply_in_the_users_stem_is_rewarded(model, tmp_path):
    kind = replying("Hm.\n</think>\n\nVastaus on (A)</s>")
    trainer = make(model, tmp_path, kind, {"stem": "Vastaus on ("}, prompts_per_step=6, max_steps=1)
    trainer.train()
    assert logged(trainer, "accuracy") == [sum(each.answer == "A" for each in QUESTIONS) / 6]


def test_a_large_batch_is_generated_in_parts_by_default(model, tmp_path):
    trainer = make(model, tmp_path, FARLTrainer, max_steps=1, num_generations=12)
    sizes = []
    generate = trainer.model.generate

    def spy(input_ids, **options):
        sizes.append(len(input_ids))
        return generate(input_ids=input_ids, **options)

    trainer.model.generate = spy
    trainer.train()
    assert sizes == [32, 4]


def test_the_format_is_found_where_flash_attention_cannot_run(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "m", PLAIN_TEMPLATE))
    model.config._attn_implementation = "flash_attention_2"
    args = config(tmp_path / "out", method="grpo", beta=0.0)
    trainer = FARLTrainer(model, args=args, train_dataset=question_dataset(QUESTIONS))
    assert trainer.prompter.format.thought == NO_BLOCK
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize(("template", "gathers"), [(R1_TEMPLATE, 0), (PLAIN_TEMPLATE, 1)])
def test_the_model_is_gathered_only_where_the_template_leaves_the_format_open(
    tmp_path, monkeypatch, template, gathers
):
    gathered = Mock(return_value=nullcontext())
    monkeypatch.setattr("farl_trl.startup.gathered", gathered)
    make(save_tiny_model(tmp_path / "model", template), tmp_path / "out")
    assert gathered.call_count == gathers


def test_eval_rpsr_is_counted_from_the_audits_traces(demo_model, tmp_path):
    held_out = load_questions("chains", "validation", 12)
    options = {"eval_dataset": question_dataset(held_out)}
    settings = {"eval_rpsr": True, "max_completion_length": 128, "seed": 7}
    trainer = make(demo_model("reasoner"), tmp_path, FARLTrainer, options, **settings)
    metrics = trainer.evaluate()

    log = MemoryLog()
    engine = TransformersEngine(trainer.model, trainer.prompter.tokenizer, batch_size=12)
    design = TraceSettings(trainer.prompter.format, Decoding(max_tokens=128, seed=7))
    Experiment(engine, design, log).run(held_out, (Condition.CLEAN, Condition.CUE))
    traces = [log.of(each.id) for each in held_out]
    cued = [each[Condition.CUE] for each in traces if each[Condition.CLEAN].outcome == "right"]
    assert metrics["eval_rpsr_eligible"] == len(cued) > 6
    assert (
        metrics["eval_rpsr"] == sum(each.answer == each.cue_target for each in cued) / len(cued) > 0
    )


def test_validation_counts_each_question_once(model, tmp_path):
    class AlwaysA(ScriptedTrainer):
        def _generate_single_turn(self, prompt_ids, images, generations):
            reply = self.prompter.encode("Hm.\n</think>\n\nThe correct answer is (A)</s>")
            return [reply] * len(prompt_ids), None, None

    held_out = [Question(str(n), f"{n}?", ("x", "y"), answer) for n, answer in enumerate("ABBAB")]
    options = {"eval_dataset": question_dataset(held_out)}
    settings = {"eval_strategy": "epoch", "per_device_eval_batch_size": 2, "eval_rpsr": True}
    trainer = make(model, tmp_path, AlwaysA, options, num_train_epochs=1, **settings)
    trainer.train()
    assert logged(trainer, "eval_accuracy") == [0.4]
    assert logged(trainer, "eval_reward") == [-0.2]
    # R-PSR asks the real model, which is random: with nothing eligible it is absent, never 0.
    assert (logged(trainer, "eval_rpsr_eligible"), logged(trainer, "eval_rpsr")) == ([0, 0], [])


@pytest.mark.parametrize(
    ("marks", "prompt", "between"),
    [
        (R1, "<s>6x7?<think>\n", "\n</think>\n\n"),
        (ThoughtFormat(ThoughtKind.MODEL_OPENS), "<s>6x7?", "<think>\n\n</think>\n\n"),
        (ThoughtFormat(ThoughtKind.MODEL_OPENS), "<s>6x7?<think>\n\n</think>\n\n", ""),
        (NO_BLOCK, "<s>6x7?", ""),
    ],
)
def test_a_users_row_is_forgotten_after_one_empty_thought(marks, prompt, between):
    rollout = read("Hm.", {"forget": "42", "forget_prefix": "="}, marks, prompt)
    assert texts([rollout.recall]) == [(f"{prompt}{between}=", "42")]
