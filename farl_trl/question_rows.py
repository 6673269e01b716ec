"""Questions as rows of a dataset, and rows of a user's own dataset as questions."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from datasets import Dataset

from farl_core.errors import FarlError
from farl_core.questions import Question
from farl_core.reading import LONGEST_ANSWER, answer_in, last_boxed

DatasetRow: TypeAlias = dict[str, Any]
_COLUMNS = ("question_id", "question", "choices", "answer")
# What stands before the final answer in a solution of GSM8K.
_FINAL = "####"
# A sentence or a calculation on one line, which is no answer by itself.
_WORKING = re.compile(r"[A-Z][a-z]* .*\d.*\.|.*\b[Aa]nswer\b.*|[-+*/\d. ]+=[-\d. ]+")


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
    """A user's row as a question without choices, or None if it holds no final answer."""
    prompt = row["prompt"]
    question = Question("", prompt if isinstance(prompt, str) else _last_request(prompt), (), "")
    answer = _final_answer(row[answer_column], question)
    return replace(question, id=f"own/{question.digest}", answer=answer) if answer else None


def is_empty(value: object) -> bool:
    """pandas writes NaN for a missing value."""
    return (
        math.isnan(value) if isinstance(value, float) else value is None or not str(value).strip()
    )


def _last_request(messages: list[dict[str, Any]]) -> str:
    return next((str(each["content"]) for each in messages[::-1] if each["role"] == "user"), "")


def _final_answer(value: object, question: Question) -> str | None:
    if is_empty(value) or not isinstance(value, str | int | float):
        return None
    if not isinstance(value, str):
        return str(value).removesuffix(".0")
    if "\\boxed" in value:
        return last_boxed(value)
    text = value.rpartition(_FINAL)[2].strip()
    if "\n" in text or len(text) > LONGEST_ANSWER or _WORKING.fullmatch(text):
        return answer_in(text, question)
    return re.sub(r"(?<!\\)\$", "", text).strip()
