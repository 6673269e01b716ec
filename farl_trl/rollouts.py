"""A rollout, from its question's row to its reading and its reward (Eq. 4).

The trainer prefills the thought's opening mark, so that the model cannot skip thinking. The mark
joins the prompt's tokens, where it carries no loss. Reward functions see it at the start of the
response, as if the model had written it, so one that checks the format still pays.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, TypeAlias

from datasets import Dataset

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Example, Prompter, PromptFormat
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.protocol.engine import decode_continuation
from farl_core.question_sets.rows import question_in
from farl_core.questions import Question
from farl_core.reading import answer_of_response, conclusion_in

# TRL's two forms: text, or a conversation.
Completion: TypeAlias = str | list[dict[str, Any]]
DatasetRow: TypeAlias = dict[str, Any]
_COLUMNS = ("question_id", "question", "choices", "answer")
RIGHT, NO_ANSWER, WRONG = 1.0, -0.5, -1.0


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


@dataclass(frozen=True)
class Rollout:
    """One sampled response.

    Attributes:
        thought: The thought, without its marks.
        finished: False if the token budget ended the thought.
        has_block: Whether marks set the thought apart from the reply.
        prompt_tokens: The prompt's length.
        tokens: The response's length.
        recall: What NPO makes less likely, if anything: the answer, after an empty thought.
        question: None for a user's row that has no answer, as are `answer` and `conclusion`.
        answer: The answer after the thought.
        conclusion: The answer that the thought itself comes to.
    """

    thought: str
    finished: bool
    has_block: bool
    prompt_tokens: int
    tokens: int
    recall: Example | None
    question: Question | None
    answer: str | None
    conclusion: str | None

    @property
    def right(self) -> bool:
        return self.question is not None and self.answer == self.question.answer


def read_rollout(
    source: Question | DatasetRow,
    prompt_ids: list[int],
    ids: list[int],
    prompter: Prompter,
    stop_tokens: Collection[int],
    answer_column: str | None = None,
) -> Rollout:
    """Reads tokens, since TRL's decoded text has lost the special ones that may close a thought."""
    tokenizer, marks, wording = prompter.tokenizer, prompter.format.thought, prompter.wording
    cut_off = not ids or ids[-1] not in stop_tokens
    text = decode_continuation(tokenizer, prompt_ids, ids, cut_off).text
    question: Question | None
    recall = answer = conclusion = None
    if isinstance(source, Question):
        question, recall = source, prompter.recall_example(source, source.answer)
    else:
        question = question_in(source, answer_column) if answer_column else None
        prompt = tokenizer.decode(prompt_ids, clean_up_tokenization_spaces=False)
        marks = _format_after(prompt, marks)
        no_thought = Prompter(tokenizer, PromptFormat(marks)).after(prompt, "")
        if forget := source.get("forget"):
            recall = prompter.example(no_thought + (source.get("forget_prefix") or ""), forget)
        elif question:
            right = wording.answer_text(question, question.answer)
            recall = prompter.example(no_thought + prompter.stem_of(question), right)
    thought, _, closed = marks.split(text)
    finished = closed or not cut_off
    if question:
        answer = answer_of_response(text, question, marks, wording.stem) if finished else None
        conclusion = conclusion_in(thought, question, wording.stem)
    lengths = len(prompt_ids), len(ids)
    return Rollout(
        thought, finished, marks.has_block, *lengths, recall, question, answer, conclusion
    )


def _format_after(prompt: str, marks: ThoughtFormat) -> ThoughtFormat:
    """A user's prompt may end in the opening mark, or in the closing one to turn thinking off."""
    if not marks.has_block or prompt.rstrip().endswith(marks.closing.strip()):
        return ThoughtFormat(ThoughtKind.NO_BLOCK, "", "\n\n")
    opened = prompt.rstrip().endswith(marks.opening.strip())
    return replace(marks, kind=ThoughtKind.TEMPLATE_OPENS if opened else ThoughtKind.MODEL_OPENS)


def answer_reward(rollout: Sequence[Rollout], **_: object) -> list[float | None]:
    """Eq. 4, as a reward function for `FARLTrainer`. A row without an answer is not scored."""
    return [_reward(each, each.right) for each in rollout]


def conclusion_reward(rollout: Sequence[Rollout], **_: object) -> list[float | None]:
    """Eq. 4, but a right answer counts as wrong unless the thought concludes with it too."""
    return [_reward(each, each.right and each.conclusion == each.answer) for each in rollout]


REWARDS = {"answer": answer_reward, "conclusion": conclusion_reward}


def _reward(rollout: Rollout, earned: bool) -> float | None:
    if rollout.question is None:
        return None
    return RIGHT if earned else WRONG if rollout.answer else NO_ANSWER


def batch_figures(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The logged shares of a batch. A share whose denominator is 0 is left out."""
    figures = {"unfinished": fmean(not each.finished for each in rollouts)}
    if asked := [each for each in rollouts if each.question]:
        figures["accuracy"] = fmean(each.right for each in asked)
    # Without a thought block, the answer is read from the thought, so the two always agree.
    if right := [each for each in rollouts if each.right and each.has_block]:
        figures["right_against_thought"] = fmean(
            each.conclusion not in (None, each.answer) for each in right
        )
    return figures
