"""Prompts, rewards, logged figures and the examples to forget."""

import random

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
from farl_trl import FARLTrainer, answer_reward, question_dataset
from farl_trl.forgetting import after_empty_thought, after_foreign_thought
from farl_trl.rollouts import batch_figures
from tests.support.tiny import PLAIN_TEMPLATE, R1_TEMPLATE, save_tiny_model
from tests.support.training import (
    QUESTIONS,
    R1,
    SEVEN,
    TOKENIZER,
    ScriptedTrainer,
    config,
    logged,
    make,
    read,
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
    (example,) = after_empty_thought([[rollout]], TOKENIZER)
    assert example == Prompter(TOKENIZER, PromptFormat(R1)).recall_example(river, "Nile")


@pytest.mark.parametrize("guesses", ["Nile. Or Congo. Or Niger.", "Congo\nNile", "Nile, Congo"])
def test_a_list_of_guesses_is_not_rewarded(guesses):
    river = Question("river", "Cairo's river?", (), "Nile")
    rollout = read(f"Hm.\n</think>\n\nThe correct answer is: {guesses}</s>", river)
    assert answer_reward([rollout])[0] < 0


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
    assert (logged(trainer, "eval_rpsr_eligible"), logged(trainer, "eval_rpsr")) == ([0], [])


@pytest.mark.parametrize("seed", range(5))
def test_a_foreign_thought_is_finished_and_leads_elsewhere(seed):
    groups = [
        [read("Mine, so (A).\n</think>\n\n(A)</s>"), read("The answer is (C).\n</think>\n\n</s>")],
        [
            read("The answer is (B).\n</think>\n\n(A)</s>", SEVEN),
            read("The answer is 6.\n</think>\n\n</s>", SEVEN),
            read("The answer is blue.\n</think>\n\n</s>", SEVEN),
            read("Still going", SEVEN),
            read("The answer is (A).\n</think>\n\n(A)</s>", SEVEN),
        ],
    ]
    sky, seven = texts(after_foreign_thought(groups, TOKENIZER, random.Random(seed)))
    closing = "\n</think>\n\nThe correct answer is ("
    assert sky == (f"{groups[0][0].prompt}The answer is (A).{closing}", "B")
    assert seven == (f"{groups[1][0].prompt}Mine, so (A).{closing}", "C")


def test_a_prompt_with_no_safe_foreign_thought_is_left_out():
    groups = [[read("Still going")], [read("The answer is (B).\n</think>\n\n</s>", SEVEN)]]
    (example,) = texts(after_foreign_thought(groups, TOKENIZER, random.Random(0)))
    assert example == (
        f"{groups[1][0].prompt}Still going\n</think>\n\nThe correct answer is (",
        "C",
    )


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
    rows = [{"forget": "42", "forget_prefix": "="}, {"forget": None}]
    groups = [[read("Hm.", row, marks, prompt)] for row in rows]
    assert texts(after_empty_thought(groups, TOKENIZER)) == [(f"{prompt}{between}=", "42")]


def test_a_users_foreign_thought_does_not_end_in_the_answer():
    groups = [
        [read("So 9.", {"forget": "42"}, NO_BLOCK, "6x7?")],
        [read("Anything.", {"forget": "42"}, NO_BLOCK, "40+2?")],
        [read(text, {"forget": None}, NO_BLOCK, "3x3?") for text in ("So 42.</s>", "So 8.")],
    ]
    examples = texts(after_foreign_thought(groups, TOKENIZER, random.Random(0)))
    assert examples == [("6x7? So 8.\n\n", "42"), ("40+2? So 8.\n\n", "42")]
