"""The conclusion reward's rival: a new order of the choices, so that no letter can be recalled."""

import random
from dataclasses import replace
from typing import Any

from farl_core.questions import Question
from farl_trl import FARLTrainer, question_dataset
from farl_trl.rollouts import prompt_column, question_of


class ShufflingTrainer(FARLTrainer):
    """Puts the choices in a new order for each rollout, since TRL reads a row once for each."""

    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        self._draw = random.Random(self.args.seed)
        self.train_dataset = self.train_dataset.with_transform(self._shuffled_rows)

    def _shuffled_rows(self, columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        questions = [shuffled(question_of(row), self._draw) for row in rows]
        prompts = prompt_column(questions, self.prompter)
        return {**question_dataset(questions).to_dict(), "prompt": prompts}


def shuffled(question: Question, draw: random.Random) -> Question:
    order = draw.sample(question.letters, len(question.letters))
    answer = question.letters[order.index(question.answer)]
    return replace(question, choices=tuple(map(question.choice, order)), answer=answer)
