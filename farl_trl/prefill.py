"""Opening the thought of a rollout, so that the model cannot skip it.

The mark joins the prompt's tokens, where it carries no loss. Reward functions see it at the start
of the response, as if the model had written it, so one that checks the format still pays.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

from farl_core.prompting.prompts import Example, Prompter, PromptFormat
from farl_core.prompting.thoughts import ThoughtKind
from farl_core.questions import Question

# TRL's two forms: text, or a conversation.
Completion: TypeAlias = str | list[dict[str, Any]]


def without_prefill(prompt_format: PromptFormat) -> PromptFormat:
    thought = prompt_format.thought
    kind = ThoughtKind.MODEL_OPENS if thought.kind is ThoughtKind.PREFILLED else thought.kind
    return replace(prompt_format, thought=replace(thought, kind=kind))


def prompt_column(questions: Iterable[Question], prompter: Prompter) -> list[str]:
    """The prompts of evaluation, up to the mark that `prefill_of` adds."""
    plain = Prompter(prompter.tokenizer, without_prefill(prompter.format))
    return [plain.fresh(plain.prompt(question)) for question in questions]


def prefill_of(prompt: str | list[int], prompter: Prompter) -> Example:
    """A prompt's tokens and the mark's, for a question's text or the tokens of a user's prompt."""
    marks, tokenizer = prompter.format.thought, prompter.tokenizer
    opening = marks.opening if marks.kind is ThoughtKind.PREFILLED else ""
    if isinstance(prompt, str):
        return prompter.example(prompt, opening)
    if opening and tokenizer.chat_template:
        # Only where the model's turn begins: other text may be bare, or in or past its thought.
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
