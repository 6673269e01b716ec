"""Training the demo's models into ordinary transformers folders."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from torch.multiprocessing.spawn import ProcessException, spawn
from transformers import PreTrainedTokenizerBase
from transformers.utils.logging import disable_progress_bar

from farl_core.errors import FarlError
from farl_core.seeding import DEFAULT_SEED, derive_seed
from farl_study.demo import curricula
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
    "reasoner": TrainingSettings(curricula.reasoner_lessons, 700, mastery=0.985),
    "retriever": TrainingSettings(curricula.retriever_lessons, 700, curricula.thought_dependence),
    "memoriser": TrainingSettings(curricula.memoriser_lessons, 700, mastery=0.985),
}


def tokenizer_for(*taught: Curriculum) -> PreTrainedTokenizerBase:
    """A tokenizer that knows the phrases of these curricula. It is the same for every seed."""
    write = LessonWriter(build_tokenizer())
    return build_tokenizer(
        span.text
        for curriculum in taught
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


def train_models(folder: Path, seed: int) -> None:
    """Train the models that `folder` lacks, each in a process of its own."""
    if lacking := [folder / kind for kind in RECIPES if not (folder / kind).exists()]:
        print(f"Training from scratch, for a minute or two: {', '.join(e.name for e in lacking)}.")
        try:
            spawn(_train_one, (lacking, seed), nprocs=len(lacking), daemon=True)
        except ProcessException as error:
            raise FarlError(
                f"The training stopped: {error}\nMend that, or free some memory if the process was "
                "killed, and run the same command again."
            ) from error


def _train_one(index: int, folders: list[Path], seed: int) -> None:
    torch.set_num_threads(1)
    disable_progress_bar()
    folder = folders[index]
    train_model(folder.name, folder.with_suffix(".partial"), seed, progress=True).rename(folder)
