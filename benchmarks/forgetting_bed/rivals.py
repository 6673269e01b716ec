"""The two obvious ways to stop memory from earning GRPO's reward."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from farl_core.questions import Question
from farl_trl import FARLTrainer, answer_reward, question_dataset
from farl_trl.prefill import prompt_column
from farl_trl.question_rows import question_of
from farl_trl.rollouts import WRONG, Rollout


class ConclusionTrainer(FARLTrainer):
    """Pays for a right answer only where the thought's conclusion is right too."""

    def __init__(self, **parts: Any) -> None:
        super().__init__(reward_funcs=conclusion_reward, **parts)


def conclusion_reward(rollout: Sequence[Rollout], **_: object) -> list[float]:
    return [
        WRONG if each.right and each.conclusion != each.answer else reward
        for each, reward in zip(rollout, answer_reward(rollout), strict=True)
    ]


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
