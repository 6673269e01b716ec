"""Forgetting after a wrong thought, and the unlikelihood loss."""

import math
import random

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from farl_core import FarlError, Question
from farl_core.prompts import FREE_FORM_STEM, STEM
from farl_trl.forgetting import after_wrong_thought, unlikelihood_loss
from tests.trainer.support import (
    QUESTIONS,
    ScriptedTrainer,
    assert_same,
    distance,
    logged,
    make,
    weights,
)
from tests.trainer.test_rollouts import SEVEN, TOKENIZER, read, texts

CLOSING = "\n</think>\n\n"


def test_the_loss_is_on_the_whole_answers_probability():
    logps = torch.tensor([[0.5, 0.8, 0.0], [0.9, 0.0, 0.0]]).log()
    loss = unlikelihood_loss(logps, torch.tensor([[1, 1, 0], [1, 0, 0]]), beta=2)
    assert loss.item() == pytest.approx(-math.log(0.6) - 0.4 - math.log(0.1) - 0.9, rel=1e-4)


@pytest.mark.parametrize("p", [0.01, 0.25, 0.9, 0.999])
def test_the_pull_on_the_answers_logit_is_its_probability_squared(p):
    logits = torch.tensor([[p, 1 - p]]).log().requires_grad_()
    unlikelihood_loss(logits.log_softmax(-1)[:, :1], torch.ones(1, 1), beta=1).backward()
    assert logits.grad[0, 0].item() == pytest.approx(p**2, rel=2e-3)


def test_an_answer_that_rounds_to_certainty_still_loses_to_its_rival():
    logits = torch.tensor([[20.0, 0.0]], requires_grad=True)
    loss = unlikelihood_loss(logits.log_softmax(-1)[:, :1], torch.ones(1, 1), beta=1)
    loss.backward()
    assert math.isfinite(loss.item())
    assert logits.grad[0, 1] < -1e-3


@pytest.mark.parametrize("seed", range(4))
def test_only_a_finished_thought_with_a_wrong_conclusion_is_used(seed):
    def unusable(*source):
        right = source[0].answer if source else "B"
        return [
            read(f"The answer is ({right}).{CLOSING}(A)</s>", *source),
            read(f"Hard to say.{CLOSING}(A)</s>", *source),
            read("The answer is (A). But wait", *source),
        ]

    groups = [[*unusable(), read(f"The answer is (C).{CLOSING}(B)</s>")], unusable(SEVEN)]
    assert texts(after_wrong_thought(groups, TOKENIZER, random.Random(seed))) == [
        (f"{groups[0][0].prompt}The answer is (C).{CLOSING}{STEM}", "B"),
        (f"{groups[1][0].prompt}{CLOSING}{STEM}", "C"),
    ]


def test_a_free_form_conclusion_is_judged_by_its_value():
    half = Question("half", "1 of 2?", (), "1/2")
    group = [read(f"The answer is {value}.{CLOSING}</s>", half) for value in ("0.5", "3", "1/2")]
    for seed in range(4):
        assert texts(after_wrong_thought([group], TOKENIZER, random.Random(seed))) == [
            (f"{group[0].prompt}The answer is 3.{CLOSING}{FREE_FORM_STEM}", " 1/2\n")
        ]


class AlwaysThinksA(ScriptedTrainer):
    """Every rollout is the same, so rewards tie and only forgetting moves the weights."""

    def _generate_single_turn(self, prompt_ids, images, generations):
        reply = self.prompter.encode(f"The answer is (A).{CLOSING}{STEM}B)</s>")
        return [reply] * len(prompt_ids), None, None


def test_a_step_equals_one_written_out_by_hand(model, tmp_path):
    assert {each.answer == "A" for each in QUESTIONS} == {True, False}
    settings = {"forget_after": "wrong", "forget_loss": "unlikelihood", "npo_optimizer": "own"}
    settings |= {"prompts_per_step": 6, "max_steps": 1, "beta": 0.0, "adam_epsilon": 1e-6}
    trainer = make(model, tmp_path, AlwaysThinksA, **settings)
    trainer.train()

    by_hand = AutoModelForCausalLM.from_pretrained(model)
    before, loss = weights(by_hand), 0
    for question in QUESTIONS:
        thought = "" if question.answer == "A" else "The answer is (A)."
        text = trainer.prompter.prompt(question) + thought + CLOSING + STEM + question.answer
        *context, letter = TOKENIZER.encode(text, add_special_tokens=False)
        p = by_hand(torch.tensor([context])).logits[0, -1].softmax(-1)[letter]
        loss += 0.5 * (-torch.log1p(-p) - p) / len(QUESTIONS)
    loss.backward()
    torch.optim.AdamW(by_hand.parameters(), 1e-2, eps=1e-6, weight_decay=0).step()

    assert distance(before, weights(by_hand)) > 1e-3
    assert_same(weights(trainer.model), weights(by_hand), 1e-4)
    assert logged(trainer, "npo/examples") == [6]


def test_a_dataset_whose_thoughts_cannot_be_read_is_refused(model, tmp_path):
    rows = Dataset.from_dict({"prompt": ["1+1?"] * 6, "forget": ["2"] * 6})
    with pytest.raises(FarlError, match="question_dataset"):
        make(model, tmp_path, options={"train_dataset": rows}, forget_after="wrong")
