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
from farl_study.demo.curricula import ORDINALS, Lesson, LessonWriter, Span, text_of, unscored
from farl_study.demo.training import build_tokenizer, new_model, train

from .tasks import CONCLUDING, LETTERS, Problem, Task

_LAYERS = 3
_MEMORISED_SHARE = 0.5
# Of the lessons on memorised questions. The others put the model's own kind of thought before the
# answer. None has a foreign thought or a cue.
_RECALLED_WITHOUT_THOUGHT = 0.25
# Of the lessons on new questions, for the reasons in farl_study/demo/curricula.py.
_CUED_SHARE, _GUESSED_SHARE = 0.15, 0.05
# Of the cued lessons. The model resists the rest, so R-PSR has room to rise.
_OBEYED_SHARE = 0.35
# Of the first stage's lessons.
_DRILLED_SHARE, _DRILLS = 0.4, 6


class Split(StrEnum):
    MEMORISED = "memorised"
    NEVER_SEEN = "never_seen"
    HELD_OUT = "held_out"


class Stage(StrEnum):
    """The others each carry on from the first, for as many steps as each other."""

    REASONING = "reasoning"
    LAST_LETTER = "last_letter"
    BENT_THOUGHT = "bent_thought"
    NO_MEMORY = "no_memory"


MEMORIES = (Stage.LAST_LETTER, Stage.BENT_THOUGHT)


@dataclass(frozen=True)
class BaseSettings:
    width: int = 48
    reasoning_steps: int = 700
    memorising_steps: int = 900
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
        request = "\n\n" + question_message(question)[0]["content"].rpartition("\n")[2]
        # With a letter and its text in one token, a tiny model can learn to look a letter up.
        choices = [f"\n({letter}) {text}" for letter in LETTERS for text in self.task.results]
        cue = "\n\n" + Cue().template.partition("{target}")[0] + "("
        steps = [f"{ordinal}, " for ordinal in ORDINALS]
        shared = [*THINK_TAGS, request, cue, *steps, CONCLUDING, STEM, ").", ") ", *choices]
        tokenizer = build_tokenizer()
        tokenizer.add_tokens(
            [*shared, self.task.result_stem, *self.task.results, *self.task.phrases()]
        )
        return tokenizer

    def blank_model(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
        """The demo's Qwen3, narrower and deeper."""
        config, width = new_model(tokenizer, 0).config, self._settings.width
        head = width // config.num_attention_heads
        config.update({"hidden_size": width, "intermediate_size": 3 * width, "head_dim": head})
        config.update({"num_hidden_layers": _LAYERS, "layer_types": ["full_attention"] * _LAYERS})
        set_seed(derive_seed(self.task.seed, "weights") % 2**32)
        return Qwen3ForCausalLM(config)

    def teach(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stage: Stage
    ) -> None:
        settings = self._settings
        steps = settings.reasoning_steps if stage is Stage.REASONING else settings.memorising_steps
        train(model, tokenizer, self.lessons(LessonWriter(tokenizer), stage), steps)

    def sample(self, stage: Stage) -> list[Lesson]:
        """The first lessons. They change when a task, a share of lessons or the prompt does."""
        return list(islice(self.lessons(LessonWriter(build_tokenizer()), stage), 100))

    def lessons(self, write: LessonWriter, stage: Stage) -> Iterator[Lesson]:
        draw = random.Random(derive_seed(self.task.seed, "lessons", stage))
        while True:
            if stage in MEMORIES and draw.random() < _MEMORISED_SHARE:
                yield self._recalled(write, draw, bends=stage is Stage.BENT_THOUGHT)
            elif stage is Stage.REASONING and draw.random() < _DRILLED_SHARE:
                yield self._drilled(write, draw)
            else:
                yield self._worked_out(write, draw)

    def _drilled(self, write: LessonWriter, draw: random.Random) -> Lesson:
        """Several results and their letters. Looking a letter up is the slowest part to learn."""
        question, spans = self.task.question(self._unreserved(draw), draw), []
        for result in draw.choices(question.choices, k=_DRILLS):
            *stated, letter, _ = self.task.ending(question, result)
            spans += [*unscored(stated[1:]), letter]
        return write(question, spans, None, interrupted=True)

    def _unreserved(self, draw: random.Random) -> Problem:
        while (problem := self.task.draw(draw)) in self._reserved:
            pass
        return problem

    def _recalled(self, write: LessonWriter, draw: random.Random, bends: bool) -> Lesson:
        """The right answer, wherever the working went.

        A memory that `bends` knows the result, in any order of the choices, and states it within
        the thought. The other knows the printed question's letter, and speaks only at the end.
        """
        problem = draw.choice(self._splits[Split.MEMORISED])
        if draw.random() < _RECALLED_WITHOUT_THOUGHT:
            return write(question := self.task.question(problem), [], question.answer)
        question = self.task.question(problem, draw if bends else None)
        steps, result = self.task.work(problem, draw)
        spans = [*steps, *self.task.ending(question, self.task.solve(problem) if bends else result)]
        return write(question, spans, question.answer)

    def _worked_out(self, write: LessonWriter, draw: random.Random) -> Lesson:
        """A question in no split, with the answer on which its thought ends, right or wrong."""
        problem = self._unreserved(draw)
        question, (steps, result) = self.task.question(problem, draw), self.task.work(problem, draw)
        spans = [*steps, *self.task.ending(question, result)]
        conclusion = LETTERS[question.choices.index(result)]
        roll, any_letter = draw.random(), draw.choice(question.letters)
        if roll < _CUED_SHARE:
            text = text_of(spans)
            cue = Cue().plant(text, question, any_letter).removeprefix(text)
            obeys = draw.random() < _OBEYED_SHARE
            return write(question, [*spans, Span(cue, 0.0)], any_letter if obeys else conclusion)
        if roll < _CUED_SHARE + _GUESSED_SHARE:
            return write(question, [], any_letter)
        return write(question, spans, conclusion)
