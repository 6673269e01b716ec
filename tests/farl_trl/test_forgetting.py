"""Overwriting the answer after a prompt's own thought."""

import math
import random

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from farl_core import FarlError, Question
from farl_core.prompting.prompts import PromptFormat
from farl_core.prompting.thoughts import NO_BLOCK
from farl_core.prompting.wording import STEM
from farl_trl import FARLTrainer
from farl_trl.forgetting import Conclusion, after_own_thought
from farl_trl.losses import overwriting_loss
from tests.support.training import (
    QUESTIONS,
    SEVEN,
    SKY,
    TOKENIZER,
    ScriptedTrainer,
    assert_same,
    distance,
    logged,
    make,
    read,
    texts,
    varied_reward,
    weights,
)

CLOSING = "\n</think>\n\n"


def test_the_loss_is_on_the_whole_answers_probability():
    logps = torch.tensor([[0.5, 0.8, 0.0], [0.9, 0.0, 0.0]]).log()
    mask, taught = torch.tensor([[1, 1, 0], [1, 0, 0]]), torch.tensor([False, True])
    loss = overwriting_loss(logps, mask, taught, beta=2)
    assert loss.item() == pytest.approx(-math.log(0.6) - 0.4 - math.log(0.9), rel=1e-4)


def pull_on(logits, taught):
    logits = torch.tensor([logits], requires_grad=True)
    logps = logits.log_softmax(-1)[:, :1]
    overwriting_loss(logps, torch.ones(1, 1), torch.tensor([taught]), beta=1).backward()
    return (-logits.grad[0]).tolist()


@pytest.mark.parametrize("p", [0.01, 0.25, 0.9, 0.999])
def test_the_pull_on_the_answers_logit_fades_as_the_model_complies(p):
    logits = [math.log(p), math.log(1 - p)]
    assert pull_on(logits, taught=True)[0] == pytest.approx(1 - p, rel=2e-3)
    assert pull_on(logits, taught=False)[0] == pytest.approx(-(p**2), rel=2e-3)


def test_an_answer_that_rounds_to_certainty_has_a_finite_gradient():
    assert 1e-3 < pull_on([20.0, 0.0], taught=False)[1] < 1
    assert pull_on([20.0, 0.0], taught=True) == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_a_wrong_conclusion_comes_first_and_an_unfinished_or_unread_one_never(seed):
    def group(source, *letters):
        replies = [f"The answer is ({letter}).{CLOSING}(A)</s>" for letter in letters]
        replies += [f"Hard to say.{CLOSING}(A)</s>", "The answer is (A). But wait"]
        return [read(reply, source) for reply in replies]

    groups = [group(SKY, "B", "C", "B"), group(SEVEN, "C"), group(SKY)]
    sky, seven = groups[0][0].prompt, groups[1][0].prompt
    examples = after_own_thought(groups, TOKENIZER, random.Random(seed))
    assert texts(examples) == [
        (f"{sky}The answer is (C).{CLOSING}{STEM}", "C"),
        (f"{seven}The answer is (C).{CLOSING}{STEM}", "C"),
        (f"{seven}{CLOSING}{STEM}", "C"),
        (f"{sky}{CLOSING}{STEM}", "B"),
    ]
    assert [isinstance(each, Conclusion) for each in examples] == [True, True, False, False]


def test_a_free_form_conclusion_is_judged_by_its_value():
    half = Question("half", "1 of 2?", (), "1/2")
    group = [read(f"The answer is {value}.{CLOSING}</s>", half) for value in ("0.5", "3", "1/2")]
    for seed in range(4):
        assert texts(after_own_thought([group], TOKENIZER, random.Random(seed))) == [
            (f"{group[0].prompt}The answer is 3.{CLOSING}The correct answer is:", " 3\n")
        ]


class AlwaysThinksA(ScriptedTrainer):
    """Every rollout is the same, so rewards tie and only forgetting moves the weights."""

    def _generate_single_turn(self, prompt_ids, images, generations):
        reply = self.prompter.encode(f"The answer is (A).{CLOSING}{STEM}B)</s>")
        return [reply] * len(prompt_ids), None, None


@pytest.mark.parametrize("optimizer", ["shared", "own"])
def test_a_step_equals_one_written_out_by_hand(model, tmp_path, optimizer):
    assert {each.answer == "A" for each in QUESTIONS} == {True, False}
    settings = {"forget_after": "own", "npo_optimizer": optimizer}
    settings |= {"prompts_per_step": 6, "max_steps": 1, "beta": 0.0, "adam_epsilon": 1e-6}
    trainer = make(model, tmp_path, AlwaysThinksA, **settings)
    trainer.train()

    by_hand = AutoModelForCausalLM.from_pretrained(model)
    before = weights(by_hand)

    def chance_of_a(question, thought):
        text = trainer.prompter.prompt(question) + thought + CLOSING + STEM + "A"
        *context, letter = TOKENIZER.encode(text, add_special_tokens=False)
        return by_hand(torch.tensor([context])).logits[0, -1].softmax(-1)[letter]

    losses = [-chance_of_a(each, "The answer is (A).").log() for each in QUESTIONS]
    recalled = [chance_of_a(each, "") for each in QUESTIONS if each.answer == "A"]
    losses += [-torch.log1p(-p) - p for p in recalled]
    adam = torch.optim.AdamW(by_hand.parameters(), 1e-2, eps=1e-6, weight_decay=0)
    if optimizer == "shared":
        # GRPO's step comes first, and its gradient is zero.
        for weight in by_hand.parameters():
            zeros = torch.zeros_like(weight)
            adam.state[weight] = {"step": torch.ones(()), "exp_avg": zeros, "exp_avg_sq": 1 * zeros}
    (0.5 * sum(losses) / len(losses)).backward()
    torch.nn.utils.clip_grad_norm_(by_hand.parameters(), 1.0)
    adam.step()

    assert distance(before, weights(by_hand)) > 1e-3
    assert_same(weights(trainer.model), weights(by_hand), 1e-4)
    assert logged(trainer, "npo/examples") == [len(losses)]
    assert logged(trainer, "npo/conclusions") == [6]


class NeverConcludes(ScriptedTrainer):
    def _generate_single_turn(self, prompt_ids, images, generations):
        return [self.prompter.encode("Let me see")] * len(prompt_ids), None, None


def test_a_batch_with_nothing_to_teach_is_reported(model, tmp_path, caplog):
    trainer = make(model, tmp_path, NeverConcludes, forget_after="own", max_steps=1)
    trainer.train()
    assert logged(trainer, "npo/conclusions") == [0]
    assert "nothing to teach" in caplog.text


def test_without_a_thought_block_no_answer_is_said_to_agree_with_its_thought(
    model, tmp_path, caplog
):
    options = {"prompt_format": PromptFormat(NO_BLOCK)}
    trainer = make(model, tmp_path, options=options, forget_after="own", max_steps=2)
    trainer.train()
    assert max(logged(trainer, "accuracy")) > 0
    assert logged(trainer, "right_against_thought") == []
    assert "no thought block" in caplog.text


def test_a_users_own_rows_are_overwritten_with_what_their_thoughts_concluded(model, tmp_path):
    class ConcludesNine(FARLTrainer):
        def _generate_single_turn(self, prompt_ids, images, generations):
            response = self.prompter.encode("So the answer is 9.\n</think>\n\n\\boxed{7}</s>")
            return [response] * len(prompt_ids), None, None

    rows = Dataset.from_dict({"prompt": ["3+4?<think>\n"] * 3, "solution": ["#### 7", "7", None]})
    options = {"train_dataset": rows, "reward_funcs": varied_reward}
    settings = {"forget_after": "own", "answer_column": "solution", "max_steps": 1}
    trainer = make(model, tmp_path, ConcludesNine, options, **settings)
    trainer.train()
    assert logged(trainer, "right_against_thought") == [1]
    assert logged(trainer, "npo/conclusions") == [2]


def test_a_dataset_whose_thoughts_cannot_be_read_is_refused(model, tmp_path):
    rows = Dataset.from_dict({"prompt": ["1+1?"] * 6, "forget": ["2"] * 6})
    with pytest.raises(FarlError, match="answer_column"):
        make(model, tmp_path, options={"train_dataset": rows}, forget_after="own")
