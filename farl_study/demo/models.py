"""Training the demo's models into ordinary transformers folders."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from transformers import PreTrainedTokenizerBase

from farl_core.seeding import DEFAULT_SEED, derive_seed
from farl_study.demo.curricula import (
    memoriser_lessons,
    reasoner_lessons,
    retriever_lessons,
    thought_dependence,
)
from farl_study.demo.lessons import Lesson, LessonWriter
from farl_study.demo.tokenizer import build_tokenizer
from farl_study.demo.training import Penalty, new_model, train

# Endless lessons, from a writer and a seed.
Curriculum: TypeAlias = Callable[[LessonWriter, int], Iterator[Lesson]]

_LESSONS_FOR_VOCABULARY = 300


class TrainingSettings(NamedTuple):
    curriculum: Curriculum
    steps: int
    penalty: Penalty | None = None
    mastery: float = 0.0


RECIPES = {
    "reasoner": TrainingSettings(reasoner_lessons, 700, mastery=0.985),
    "retriever": TrainingSettings(retriever_lessons, 700, thought_dependence),
    "memoriser": TrainingSettings(memoriser_lessons, 700, mastery=0.985),
}


def tokenizer_for(*curricula: Curriculum) -> PreTrainedTokenizerBase:
    """A tokenizer that knows the phrases of these curricula. It is the same for every seed."""
    write = LessonWriter(build_tokenizer())
    return build_tokenizer(
        span.text
        for curriculum in curricula
        for lesson in islice(curriculum(write, 0), _LESSONS_FOR_VOCABULARY)
        for span in lesson
    )


def train_model(kind: str, folder: Path, seed: int = DEFAULT_SEED, progress: bool = False) -> Path:
    """Train one of `RECIPES` from scratch, and save it with its tokenizer."""
    curriculum, steps, penalty, mastery = RECIPES[kind]
    tokenizer = tokenizer_for(*(recipe.curriculum for recipe in RECIPES.values()))
    seed = derive_seed(seed, kind)
    model = new_model(tokenizer, seed)
    lessons = curriculum(LessonWriter(tokenizer), seed)
    label, row = f"{kind}: training" if progress else None, list(RECIPES).index(kind)
    train(model, tokenizer, lessons, steps, penalty=penalty, mastery=mastery, label=label, row=row)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
