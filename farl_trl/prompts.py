"""From questions to a dataset's rows, and from rows to the tokens that begin a rollout.

The trainer prefills the thought's opening mark, so that the model cannot skip thinking. The mark
joins the prompt's tokens, where it carries no loss. Reward functions see it at the start of the
response, as if the model had written it, so one that checks the format still pays.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from datasets import Dataset

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Example, Prompter, PromptFormat
from farl_core.prompting.thoughts import ThoughtKind
from farl_core.questions import Question

# TRL's two forms: text, or a conversation.
Completion: TypeAlias = str | list[dict[str, Any]]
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


def without_prefill(prompt_format: PromptFormat) -> PromptFormat:
    thought = prompt_format.thought
    kind = ThoughtKind.MODEL_OPENS if thought.kind is ThoughtKind.PREFILLED else thought.kind
    return replace(prompt_format, thought=replace(thought, kind=kind))


def prompt_column(questions: Iterable[Question], prompter: Prompter) -> list[str]:
    """An audit's prompts, up to the mark that `prefill_of` adds."""
    plain = Prompter(prompter.tokenizer, without_prefill(prompter.format))
    return [plain.fresh(plain.prompt(question)) for question in questions]


def prefill_of(prompt: str | list[int], prompter: Prompter) -> Example:
    """The tokens of a prompt and of its mark. A question comes as text, a user's row as tokens."""
    marks, tokenizer = prompter.format.thought, prompter.tokenizer
    opening = marks.opening if marks.kind is ThoughtKind.PREFILLED else ""
    if isinstance(prompt, str):
        return prompter.example(prompt, opening)
    if opening and tokenizer.chat_template:
        # Prefill only a prompt that ends as the template begins the model's turn.
        chat = prompter.format.chat.render(tokenizer, [{"role": "user", "content": "???"}])
        turn = tokenizer.decode(prompter.encode(chat)).rpartition("???")[2]
        if (text := tokenizer.decode(prompt, clean_up_tokenization_spaces=False)).endswith(turn):
            return prompter.example(text, opening)
    return Example(prompt, [])


def with_prefill(prompter: Prompter, start: Example, completion: Completion) -> Completion:
    """What TRL would have decoded, had the model written the mark."""
    mark = prompter.tokenizer.decode(start.answer, skip_special_tokens=True)
    if isinstance(completion, str):
        return mark + completion
    if not mark or getattr(prompter.tokenizer, "response_template", None):
        return completion  # TRL's parser has read the mark in the prompt.
    return [completion[0] | {"content": mark + completion[0]["content"]}, *completion[1:]]
