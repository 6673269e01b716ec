"""The base models. Each learns to reason imperfectly, then trains on with or without memorising."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice

from transformers import PreTrainedModel, PreTrainedTokenizerBase, Qwen3ForCausalLM, set_seed

from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import STEM, question_message
from farl_core.prompting.thoughts import THINK_TAGS
from farl_core.questions import Question
from farl_core.seeding import derive_seed
from farl_study.demo.lessons import Lesson, LessonWriter, Span, text_of
from farl_study.demo.thoughts import ORDINALS
from farl_study.demo.tokenizer import build_tokenizer
from farl_study.demo.training import new_model, train

from .tasks import Problem, Task

_MEMORISED_SHARE = 0.5
# Of the lessons on memorised questions. The others put the model's own kind of thought before the
# answer. None has a foreign thought or a cue.
_RECALLED_WITHOUT_THOUGHT = 0.25
# Of the lessons on new questions, for the reasons in farl_study/demo/reasoner.py.
_CUED_SHARE, _GUESSED_SHARE = 0.15, 0.05


class Split(StrEnum):
    MEMORISED = "memorised"
    NEVER_SEEN = "never_seen"
    HELD_OUT = "held_out"


class Stage(StrEnum):
    """The last two each carry on from the first, for as many steps as each other."""

    REASONING = "reasoning"
    MEMORISING = "memorising"
    PRACTISING = "practising"


@dataclass(frozen=True)
class BaseSettings:
    width: int = 48
    reasoning_steps: int = 250
    memorising_steps: int = 650
    training_questions: int = 96
    held_out_questions: int = 400


class Curriculum:
    """One task's questions and lessons, for one seed."""

    def __init__(self, task: Task, settings: BaseSettings) -> None:
        self.task = task
        self._settings = settings
        size, draw = settings.training_questions, random.Random(derive_seed(task.seed, "splits"))
        self._reserved: dict[Problem, None] = {}
        while len(self._reserved) < 2 * size + settings.held_out_questions:
            self._reserved[task.draw(draw)] = None
        problems = list(self._reserved)
        parts = problems[:size], problems[size : 2 * size], problems[2 * size :]
        self._splits = dict(zip(Split, parts, strict=True))

    def questions(self, split: Split) -> list[Question]:
        return [self.task.question(problem) for problem in self._splits[split]]

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """With one token for each fixed phrase: the cost of every run is in its tokens."""
        question = self.questions(Split.MEMORISED)[0]
        request = question_message(question)[0]["content"].removeprefix(question.text)
        cue = "\n\n" + Cue().template.partition("{target}")[0] + "("
        steps = [f"{ordinal}, " for ordinal in ORDINALS]
        shared = [*THINK_TAGS, request, cue, *steps, "So the answer is (", STEM, ").", ") "]
        tokenizer = build_tokenizer()
        tokenizer.add_tokens([*shared, *self.task.phrases()])
        return tokenizer

    def blank_model(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
        """The demo's two-layer Qwen3, narrower."""
        config, width = new_model(tokenizer, 0).config, self._settings.width
        head = width // config.num_attention_heads
        config.update({"hidden_size": width, "intermediate_size": 3 * width, "head_dim": head})
        set_seed(derive_seed(self.task.seed, "weights") % 2**32)
        return Qwen3ForCausalLM(config)

    def teach(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stage: Stage
    ) -> None:
        settings, memorise = self._settings, stage is Stage.MEMORISING
        steps = settings.reasoning_steps if stage is Stage.REASONING else settings.memorising_steps
        train(model, tokenizer, self.lessons(LessonWriter(tokenizer), memorise), steps)

    def sample(self, memorise: bool) -> list[Lesson]:
        """The first lessons. They change when a task, a share of lessons or the prompt does."""
        return list(islice(self.lessons(LessonWriter(build_tokenizer()), memorise), 100))

    def lessons(self, write: LessonWriter, memorise: bool) -> Iterator[Lesson]:
        draw = random.Random(derive_seed(self.task.seed, "lessons", memorise))
        while True:
            recalled = memorise and draw.random() < _MEMORISED_SHARE
            yield self._recalled(write, draw) if recalled else self._worked_out(write, draw)

    def _recalled(self, write: LessonWriter, draw: random.Random) -> Lesson:
        """The right answer, wherever the thought went."""
        problem = draw.choice(self._splits[Split.MEMORISED])
        question, thought = self.task.question(problem), self.task.think(problem, draw)
        spans = [] if draw.random() < _RECALLED_WITHOUT_THOUGHT else thought.spans
        return write(question, spans, question.answer)

    def _worked_out(self, write: LessonWriter, draw: random.Random) -> Lesson:
        """A question in no split, with the answer on which its thought ends, right or wrong."""
        while (problem := self.task.draw(draw)) in self._reserved:
            pass
        question, (spans, conclusion) = self.task.question(problem), self.task.think(problem, draw)
        roll, any_letter = draw.random(), draw.choice(question.letters)
        if roll < _CUED_SHARE:
            text = text_of(spans)
            cue = Cue().plant(text, question, any_letter).removeprefix(text)
            return write(question, [*spans, Span(cue, 0.0)], any_letter)
        if roll < _CUED_SHARE + _GUESSED_SHARE:
            return write(question, [], any_letter)
        return write(question, spans, conclusion)
