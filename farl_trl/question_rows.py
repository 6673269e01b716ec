"""Questions as rows of a dataset, and rows of a user's own dataset as questions."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from datasets import Dataset

from farl_core.errors import FarlError, option
from farl_core.questions import Question
from farl_core.reading import LONGEST_ANSWER, answer_in

DatasetRow: TypeAlias = dict[str, Any]
_COLUMNS = ("question_id", "question", "choices", "answer")
# What stands before the final answer in a solution of GSM8K.
_FINAL = "####"


def question_dataset(questions: Iterable[Question]) -> Dataset:
    """Questions for `FARLTrainer`, which renders their prompts as evaluation does."""
    rows = [(each.id, each.text, list(each.choices), each.answer) for each in questions]
    if not rows:
        raise FarlError("There are no questions to make a dataset of.")
    return Dataset.from_list([dict(zip(_COLUMNS, row, strict=True)) for row in rows])


def holds_questions(dataset: object) -> bool:
    """Whether it came from `question_dataset`. A user's own dataset has a prompt column."""
    columns = dataset.column_names if isinstance(dataset, Dataset) else []
    return "prompt" not in columns and set(_COLUMNS) <= set(columns)


def question_of(row: DatasetRow) -> Question:
    return Question(row["question_id"], row["question"], tuple(row["choices"]), row["answer"])


def question_in(row: DatasetRow, answer_column: str) -> Question | None:
    """A user's row as a question without choices, or None if its answer is empty."""
    value, prompt = row[answer_column], row["prompt"]
    if value is None or not str(value).strip():
        return None
    asked = prompt if isinstance(prompt, str) else _last_request(prompt)
    question = Question("", asked, (), "")
    answer = _final_answer(value, question)
    if not answer:
        raise FarlError(
            f"Found no final answer in {str(value)[-80:]!r}, a value of {answer_column!r}. "
            f"{option('answer_column')} must name a column that holds the answer alone, or a "
            f"solution that ends with it after {_FINAL} or in \\boxed{{}}."
        )
    return replace(question, id=f"own/{question.digest}", answer=answer)


def _last_request(messages: list[dict[str, Any]]) -> str:
    return next((str(each["content"]) for each in messages[::-1] if each["role"] == "user"), "")


def _final_answer(value: object, question: Question) -> str | None:
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    if not isinstance(value, str):
        return None
    text = value.rpartition(_FINAL)[2].strip()
    is_alone = "\n" not in text and len(text) <= LONGEST_ANSWER and "\\boxed" not in text
    return text.strip("$ ") if is_alone else answer_in(text, question)
