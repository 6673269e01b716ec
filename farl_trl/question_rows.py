"""Questions as rows of a dataset. All that training knows of choices and letters is here."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from datasets import Dataset

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter, answer_text, stem_of
from farl_core.prompting.thoughts import ThoughtFormat
from farl_core.questions import Question
from farl_core.reading import answer_of_response, conclusion_in

_COLUMNS = ("question_id", "question", "choices", "answer")


class Target(NamedTuple):
    """An answer to forget.

    Attributes:
        prefix: Comes between the closed thought and the answer, and carries no loss.
        text: The answer.
        decisive: The start of `text` that settles the rest, such as a choice's letter.
    """

    prefix: str
    text: str
    decisive: str


def question_dataset(questions: Iterable[Question]) -> Dataset:
    """Questions for `FARLTrainer`, which renders their prompts as evaluation does."""
    rows = [(each.id, each.text, list(each.choices), each.answer) for each in questions]
    if not rows:
        raise FarlError("There are no questions to make a dataset of.")
    return Dataset.from_list([dict(zip(_COLUMNS, row, strict=True)) for row in rows])


def holds_questions(dataset: object) -> bool:
    """Whether it came from `question_dataset`. A user's own dataset has a prompt column."""
    if not isinstance(dataset, Dataset):
        return False
    return "prompt" not in dataset.column_names and set(_COLUMNS) <= set(dataset.column_names)


def question_of(row: Mapping[str, Any]) -> Question:
    return Question(row["question_id"], row["question"], tuple(row["choices"]), row["answer"])


def rollout_prompt(question: Question, prompter: Prompter) -> str:
    return prompter.fresh(prompter.prompt(question))


def target_of(question: Question, answer: str | None = None) -> Target:
    """The right answer, unless another is given."""
    answer = answer or question.answer
    text = answer_text(question, answer)
    return Target(stem_of(question), text, text if question.is_free_form else answer)


def has_letter(question: Question | None) -> bool:
    """Whether the answer's first token settles the rest."""
    return question is not None and not question.is_free_form


def answer_in(response: str, question: Question, thought_format: ThoughtFormat) -> str | None:
    return answer_of_response(response, question, thought_format)


def conclusion_of(thought: str, question: Question) -> str | None:
    return conclusion_in(thought, question)


def is_right(answer: str | None, question: Question) -> bool:
    return answer == question.answer
