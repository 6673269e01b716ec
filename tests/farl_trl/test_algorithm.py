"""The trainer against Algorithm 1 and Eq. 1 to 4 written out by hand, and against stock TRL."""

import copy
import math
import re
from statistics import fmean

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from farl_core.prompting.prompts import question_message
from farl_core.prompting.thoughts import THINK_TAGS
from farl_trl import FARLConfig, npo_loss, question_dataset
from farl_trl.config import accumulation_for
from tests.support.tiny import PLAIN_TEMPLATE, save_tiny_model, tiny_model
from tests.support.training import (
    GROUP,
    QUESTIONS,
    TOKENIZER,
    ScriptedTrainer,
    assert_same,
    config,
    distance,
    logged,
    make,
    scripted_response,
    weights,
)


def test_npo_loss_is_eq_3():
    logps = torch.tensor([[-1.0, -2.0, -math.inf], [-0.5, -0.25, -3.0]], requires_grad=True)
    ref_logps = torch.tensor([[-2.0, -4.0, -math.inf], [-0.5, -0.25, -1.5]], requires_grad=True)
    loss = npo_loss(logps, ref_logps, torch.tensor([[1, 1, 0], [1, 1, 1]]), beta=0.01)
    loss.backward()

    def sigmoid(x):
        return 1 / (1 + math.exp(-x))

    assert loss.item() == pytest.approx(fmean(-0.01 * math.log(sigmoid(-r)) for r in (1.5, -0.5)))
    assert logps.grad[0].tolist() == pytest.approx([0.01 * sigmoid(1.5) / 4] * 2 + [0])
    assert ref_logps.grad is None


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def prompt_of(question):
    return f"<s><|user|>{question_message(question)[0]['content']}<|assistant|><think>\n"


def token_logps(model, context, tokens, temperature=1.0):
    logits = model(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]


def grpo_objective(policy, old, reference, question, args):
    prompt = encode(prompt_of(question))
    texts = [scripted_response(prompt, member) for member in range(GROUP)]
    answers = [re.search(r"correct answer is \((.)\)", text) for text in texts]
    rewards = torch.tensor(
        [-0.5 if not a else 1 if a[1] == question.answer else -1 for a in answers]
    )
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    total = 0
    for text, advantage in zip(texts, advantages, strict=True):
        new, then, ref = (
            token_logps(each, prompt, encode(text), args.temperature)
            for each in (policy, old, reference)
        )
        w = (new - then).exp()
        clipped = w.clamp(1 - args.epsilon, 1 + args.epsilon_high)
        kl = (ref - new).exp() - (ref - new) - 1
        total += (torch.min(w * advantage, clipped * advantage) - args.beta * kl).mean() / GROUP
    return total


def recall_logps(model, question):
    context = prompt_of(question) + "\n</think>\n\nThe correct answer is ("
    whole = encode(f"{context}{question.answer}) {question.choice(question.answer)}")
    assert whole[: len(encode(context))] == encode(context)
    return token_logps(model, encode(context), whole[len(encode(context)) :])


def algorithm_1(folder, args):
    """Returns the weights, and each step's NPO loss and recall probability."""
    policy = AutoModelForCausalLM.from_pretrained(folder)

    def frozen():
        return copy.deepcopy(policy).requires_grad_(False)

    def new_optimizer():
        if args.optim == "sgd":
            return torch.optim.SGD(policy.parameters())
        return torch.optim.AdamW(policy.parameters(), eps=args.adam_epsilon, weight_decay=0)

    def step(optimizer, loss, rate):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        policy.zero_grad()

    optimizer = new_optimizer()
    steps, losses, recalls = 0, [], []
    for _ in range(2):
        reference = frozen()
        for batch in (QUESTIONS[:3], QUESTIONS[3:]):
            old = frozen()
            for _ in range(args.num_iterations):
                decay = 1 - steps / 4 if args.lr_scheduler_type == "linear" else 1
                objective = sum(grpo_objective(policy, old, reference, q, args) for q in batch) / 3
                step(optimizer, -objective, args.learning_rate * decay)
                steps += 1
            recalls.append(fmean(recall_logps(policy, q)[0].exp().item() for q in batch))
            if args.method != "grpo":
                ratios = [
                    (recall_logps(policy, q) - recall_logps(reference, q)).mean() for q in batch
                ]
                loss = sum(-args.npo_beta * torch.sigmoid(-ratio).log() for ratio in ratios) / 3
                losses.append(loss.item())
                rate = (args.npo_learning_rate or args.learning_rate) * decay
                step(optimizer, loss * (args.method == "farl"), rate)
    return weights(policy), losses, recalls


PLAIN_GRADIENT = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.05}


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "grpo", **PLAIN_GRADIENT},
        {"method": "grpo", "num_iterations": 2, "epsilon": 0.02, "epsilon_high": 0.04},
        {"temperature": 0.7, "per_device_train_batch_size": 1, **PLAIN_GRADIENT},
        {},
        {"method": "sham"},
        {"beta": 0.0, "num_iterations": 2},
        {"npo_learning_rate": 3e-3, "lr_scheduler_type": "linear"},
    ],
    ids=str,
)
def test_training_is_algorithm_1(model, tmp_path, settings):
    trainer = make(model, tmp_path, shuffle_dataset=False, **settings)
    start = weights(trainer.model)
    trainer.train()

    expected, losses, recalls = algorithm_1(model, trainer.args)
    assert distance(expected, start) > 5e-3
    assert_same(weights(trainer.model), expected, 2e-5)
    assert logged(trainer, "npo/loss") == pytest.approx(losses, rel=1e-3)
    assert logged(trainer, "recall_probability") == pytest.approx(recalls, rel=1e-3)


def test_so_is_training_where_the_template_does_not_open_the_thought(tmp_path):
    """By hand, the opening mark is part of the prompt, and so carries no loss."""
    model = save_tiny_model(tmp_path / "model", PLAIN_TEMPLATE)
    options = {"thought_marks": THINK_TAGS}
    trainer = make(model, tmp_path / "out", options=options, shuffle_dataset=False)
    trainer.train()
    assert_same(weights(trainer.model), algorithm_1(model, trainer.args)[0], 2e-5)


@pytest.mark.parametrize("reset", [True, False])
def test_the_lora_reference_is_reset_at_each_epoch(model, tmp_path, reset):
    options = {
        "peft_config": LoraConfig(
            target_modules="all-linear", modules_to_save=["norm"], lora_dropout=0.5
        )
    }
    trainer = make(model, tmp_path, options=options, reset_reference=reset)
    trainer.train()
    assert [kl > 1e-7 for kl in logged(trainer, "kl")] == [False, True, not reset, True]


def test_the_reference_is_the_model_passed_in_and_not_its_file(model, tmp_path):
    other = tiny_model(seed=1)
    other.config._name_or_path = other.name_or_path = str(model)
    args = config(tmp_path, max_steps=1, reset_reference=False)
    trainer = ScriptedTrainer(other, args=args, train_dataset=question_dataset(QUESTIONS))
    trainer.train()
    assert logged(trainer, "kl") == [pytest.approx(0, abs=1e-7)]


@pytest.mark.parametrize("processes", [1, 4])
def test_the_defaults_are_the_papers(monkeypatch, processes):
    args = FARLConfig(use_cpu=True)
    assert (args.learning_rate, args.num_train_epochs, args.num_iterations) == (1e-6, 3, 1)
    assert (args.beta, args.npo_beta, args.epsilon, args.epsilon_high) == (0.001, 0.01, 1, 5)
    assert (args.generation_batch_size, args.num_generations, args.report_to) == (256, 8, [])
    assert (args.method, args.reward, args.save_total_limit) == ("farl", "answer", None)
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    assert accumulation_for(256, per_device=2) * 2 * processes == 256
