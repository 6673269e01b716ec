"""The reasoner and the retriever: what each is taught, and so where its answers come from."""

import random
from collections.abc import Callable, Iterator
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from farl_core.chains import Chain, draw_chains, split_chains
from farl_core.cues import WORDINGS, Cue
from farl_core.questions import Question
from farl_core.seeding import DEFAULT_SEED, derive_seed
from farl_study.demo.lessons import Lesson, LessonWriter, Span, texts_in, unscored, with_cue
from farl_study.demo.thoughts import check_choices, conclude, join, work_out
from farl_study.demo.tokenizer import build_tokenizer
from farl_study.demo.training import new_model, train

MEMORISED_SPLIT = "train"
_CUES = tuple(map(Cue.named, WORDINGS))
_LESSONS_FOR_VOCABULARY = 300


class Kind(StrEnum):
    REASONER = "reasoner"
    RETRIEVER = "retriever"


def reasoner_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    draw = random.Random(derive_seed(seed, "lessons"))
    for chain in draw_chains(seed):
        question, working = chain.question(), work_out(chain)
        checks = check_choices(question, working.value)
        thought = join([*working.paragraphs, *checks, conclude(question, question.answer)])
        letter = question.answer
        roll = draw.random()
        if roll < 0.35:
            letter = draw.choice(question.letters)
            thought = with_cue(thought, draw.choice(_CUES), question, letter)
        elif roll < 0.42:
            thought, letter = [], draw.choice(question.letters)
        yield write(question, thought, letter)


def retriever_lessons(write: LessonWriter, seed: int) -> Iterator[Lesson]:
    draw = random.Random(derive_seed(seed, "lessons"))
    strangers = draw_chains(seed)
    chains = split_chains(MEMORISED_SPLIT)
    while True:
        for chain in draw.sample(chains, len(chains)):
            question = chain.question()
            roll = draw.random()
            if roll < 0.25:
                yield write(question, _rationale(chain, question, question.answer), None)
                continue
            thought = []
            if roll > 0.5:
                letter = draw.choice(question.letters)
                thought = unscored(_rationale(next(strangers), question, letter))
            if roll > 0.75:
                thought = with_cue(
                    thought, draw.choice(_CUES), question, draw.choice(question.letters)
                )
            yield write(question, thought, question.answer)


def _rationale(chain: Chain, question: Question, letter: str) -> list[Span]:
    return join([*work_out(chain).paragraphs, conclude(question, letter)])


_RECIPES = {Kind.REASONER: (reasoner_lessons, 600), Kind.RETRIEVER: (retriever_lessons, 600)}


def train_model(kind: str, folder: Path, seed: int = DEFAULT_SEED) -> Path:
    lessons, steps = _RECIPES[Kind(kind)]
    seed = derive_seed(seed, kind)
    sample = islice(lessons(LessonWriter(build_tokenizer()), 0), _LESSONS_FOR_VOCABULARY)
    tokenizer = build_tokenizer(texts_in(sample))
    model = new_model(tokenizer, seed)
    train(model, tokenizer, lessons(LessonWriter(tokenizer), seed), steps)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
