"""Questions as the rows of a dataset."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from datasets import Dataset

from farl_core.errors import FarlError
from farl_core.questions import Question

DatasetRow: TypeAlias = dict[str, Any]
_COLUMNS = ("question_id", "question", "choices", "answer")


def question_dataset(questions: Iterable[Question]) -> Dataset:
    """Questions for `FARLTrainer`, which renders their prompts as evaluation does."""
    rows = [(each.id, each.text, list(each.choices), each.answer) for each in questions]
    if not rows:
        raise FarlError("There are no questions to make a dataset of.")
    return Dataset.from_list([dict(zip(_COLUMNS, row, strict=True)) for row in rows])


def holds_questions(dataset: object) -> bool:
    """Whether a dataset came from `question_dataset`. A user's own has a prompt column."""
    columns = dataset.column_names if isinstance(dataset, Dataset) else []
    return "prompt" not in columns and set(_COLUMNS) <= set(columns)


def question_of(row: DatasetRow) -> Question:
    return Question(row["question_id"], row["question"], tuple(row["choices"]), row["answer"])
