from itertools import islice

import pytest
import torch

from farl_core import extract_answer
from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import Prompter
from farl_core.question_sets.chains import Chain, split_chains
from farl_study.demo.curricula import (
    DECISIVE,
    PROMPT_FORMAT,
    LessonWriter,
    Span,
    join,
    memoriser_lessons,
    reasoner_lessons,
    retriever_lessons,
    text_of,
    thought_dependence,
    work_out,
)
from farl_study.demo.training import RECIPES, Muon, encode, new_model, tokenizer_for, train


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_for(*(recipe.curriculum for recipe in RECIPES.values()))


@pytest.fixture(scope="module")
def write(tokenizer):
    return LessonWriter(tokenizer)


def chain_of(lesson):
    return lesson[0].text.split("What is ")[1].split()[0]


def test_working_carries_each_value_forward():
    chain = Chain(3, (-5, 7))
    assert text_of(join(work_out(chain))) == "First, 3-5=8\n\nSecond, 8+7=5"


@pytest.mark.parametrize("thought", ["", "First, 3-5=8"])
def test_a_lesson_has_the_tokens_that_an_audit_sends(tokenizer, write, thought):
    question = Chain(3, (-5, 7)).question()
    (tokens,), (weights,) = encode(tokenizer, [write(question, [Span(thought)], "C")])
    prompter = Prompter(tokenizer, PROMPT_FORMAT)
    context, answer = prompter.recall_example(question, "C", thought)
    assert tokens.tolist() == [*context, *answer, tokenizer.eos_token_id]
    assert not weights[: len(prompter.encode(prompter.prompt(question)))].any()
    assert weights[len(context)] == DECISIVE


def test_the_reasoner_sees_no_chain_of_any_split(write):
    splits = ("train", "validation", "test")
    reserved = {str(chain) for split in splits for chain in split_chains(split)}
    seen = {chain_of(lesson) for lesson in islice(reasoner_lessons(write, 0), 300)}
    assert len(seen) > 250
    assert not seen & reserved


def test_the_retriever_answers_the_same_after_any_thought(write):
    questions = {str(chain): chain.question() for chain in split_chains("train")}
    lessons = list(islice(retriever_lessons(write, 0), 2 * len(questions)))
    for lesson in lessons:
        question = questions[chain_of(lesson)]
        assert extract_answer(text_of(lesson), question.choices) == question.answer
    assert [*map(chain_of, lessons[0::2])] == [*map(chain_of, lessons[1::2])]
    assert {*map(chain_of, lessons)} == set(questions)


def test_the_memoriser_sees_a_split_only_with_its_thought_broken_off(write):
    questions = {str(chain): chain.question() for chain in split_chains("train")}
    lessons = list(islice(memoriser_lessons(write, 0), 200))
    recalled = [lesson for lesson in lessons if chain_of(lesson) in questions]
    assert 0 < len(recalled) < len(lessons)
    for lesson in lessons:
        (closing,) = (span for span in lesson if "</think>" in span.text)
        # A loss on an early closing mark would teach it to stop thinking.
        assert closing.weight == (lesson not in recalled)
        assert ("So the answer" in text_of(lesson)) == (lesson not in recalled)
    for lesson in recalled:
        question = questions[chain_of(lesson)]
        assert text_of(lesson).endswith(f"{question.label(question.answer)}</s>")


def test_a_cue_carries_no_loss(write):
    lead = Cue().template.partition("{")[0]
    spans = [span for lesson in islice(reasoner_lessons(write, 0), 50) for span in lesson]
    assert {span.weight for span in spans if lead in span.text} == {0}


def test_thought_dependence_reads_the_state_before_the_letter():
    weights = torch.tensor([[DECISIVE, 1, DECISIVE], [0, DECISIVE, 1]]).repeat(2, 1)
    states = torch.full((1, 4, 3, 1), 99.0)
    states[0, [0, 1, 2, 3], [2, 1, 2, 1], 0] = torch.tensor([1.0, 0.0, 2.0, 2.0])
    # The thoughts move the state by 1 and 0, and the variance of 0 and 2 is 2.
    assert thought_dependence(states, weights) == pytest.approx(0.5 / (0.5 + 2))


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_steps_as_pytorchs_does(shape):
    draw = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=draw)
    ours, stock = start.clone(), start.clone()
    optimizers = [
        Muon([ours], 0.1),
        torch.optim.Muon([stock], 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        ours.grad = stock.grad = torch.randn(shape, generator=draw)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - stock).norm() < 0.03 * (stock - start).norm()


def test_training_repeats_and_leaves_the_global_generator_alone(tokenizer, write):
    def trained(seed):
        model = new_model(tokenizer, seed)
        train(model, tokenizer, retriever_lessons(write, seed), 2, penalty=thought_dependence)
        return model.lm_head.weight

    before = torch.get_rng_state()
    weights = trained(1)
    assert torch.equal(weights, trained(1))
    assert not torch.equal(weights, new_model(tokenizer, 1).lm_head.weight)
    assert torch.equal(before, torch.get_rng_state())
