"""Every prompt, stem and prefill: for evaluation, poisoning, SFT, GRPO and NPO alike."""

import json
import re
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from string import ascii_uppercase
from typing import Any, NamedTuple, Protocol
from unicodedata import east_asian_width

from jinja2 import TemplateError

from farl_core.errors import FarlError, option
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.questions import Question

STEM = "The correct answer is ("
PLACEHOLDER = "X"
_CLOSING_BRACKETS = dict(zip("([{\uff08\u3010\u300c", ")]}\uff09\u3011\u300d", strict=True))
_COLONS = {"(": ":", "\uff08": "\uff1a"}
# How many of a thought's last characters are read for its conclusion.
_THOUGHT_SHOWN = 1200
# Enough of a text's last characters to fix how a letter after them is tokenized.
_STEM_END = 32
_SPACED_TEXT = "Is it\n(A) or not?"
PINNED_DATE = "2026-01-01"


class Stem(NamedTuple):
    """The text before an answer, and the bracket or tag that closes the answer, if any."""

    text: str
    closing: str

    def completion(self, answer: str) -> str:
        return gap_after(self.text) + answer + self.closing


def gap_after(stem: str) -> str:
    """The space before an answer. Tokenizers join it to the answer, so no stem ends in it."""
    last = stem[-1]
    return "" if last in (*_CLOSING_BRACKETS, ">", "\n") or east_asian_width(last) in "WF" else " "


@dataclass(frozen=True)
class Wording:
    """The user's `prompt` and `stem`, as `PromptOptions` describes them. None stands for ours."""

    prompt: str | None = None
    stem: str | None = None

    def stem_for(self, free_form: bool) -> Stem:
        """A round bracket is for a letter. Before a free-form answer it becomes a colon."""
        text = (self.stem or STEM).rstrip(" ")
        if free_form and (colon := _COLONS.get(text[-1])):
            text = text[:-1].rstrip(" :\uff1a") + colon
        tag = re.search(r"<(\w+)>\Z", text)
        return Stem(text, f"</{tag[1]}>" if tag else _CLOSING_BRACKETS.get(text[-1], ""))

    def answer_text(self, question: Question, answer: str) -> str:
        """What follows the stem, such as `B) text`, or a free-form answer and a newline."""
        stem = self.stem_for(question.is_free_form)
        if question.is_free_form:
            return f"{stem.completion(answer)}\n"
        repeats_choice = stem.text[-1] in _COLONS
        return stem.completion(answer) + (f" {question.choice(answer)}" if repeats_choice else "")

    def ask(self, question: Question) -> str:
        """The user's message. Choices follow the question unless the prompt gives them a place."""
        prompt = self.prompt or f"{{question}}\n\n{self._request(question)}"
        if question.is_free_form:
            prompt = re.sub(r"\s*\{choices\}", "", prompt)
        elif "{choices}" not in prompt:
            prompt = prompt.replace("{question}", "{question}\n\n{choices}", 1)
        parts = {
            "{question}": question.text,
            "{choices}": "\n".join(map(question.label, question.letters)),
            "{letters}": ", ".join(question.letters),
        }
        # Not str.format: a prompt may hold LaTeX braces.
        return re.sub(r"\{\w+\}", lambda name: parts.get(name[0], name[0]), prompt)

    def _request(self, question: Question) -> str:
        stem, letters = self.stem_for(question.is_free_form), question.letters
        form = stem.text + stem.completion(PLACEHOLDER)
        kind = f"{', '.join(letters[:-1])} or {letters[-1]}" if letters else "your answer, in brief"
        return f'Think, then end with "{form}", where {PLACEHOLDER} is {kind}.'


_CONCLUSION = Wording(stem="They settle on (")


class Tokenizer(Protocol):
    """What we use of a transformers tokenizer. Naming its class would import torch."""

    name_or_path: str
    chat_template: str | None
    eos_token: str
    eos_token_id: int

    def encode(self, text: str, **options: object) -> list[int]: ...

    def decode(self, tokens: list[int], **options: object) -> str: ...

    def get_chat_template(self) -> str: ...

    def apply_chat_template(self, messages: list[dict[str, str]], **options: object) -> str: ...


@dataclass(frozen=True)
class Chat:
    """What the chat template is told, beside the question.

    Attributes:
        system: A system message, if any.
        switches: The template variables with which FARL turns thinking on.
        date: The day that the template sees, so that tomorrow's prompt equals today's.
        kwargs: The user's template variables, which override the switches.
    """

    system: str | None = None
    switches: dict[str, bool | str] = field(default_factory=dict)
    date: str = PINNED_DATE
    kwargs: dict[str, Any] = field(default_factory=dict)

    def render(self, tokenizer: Tokenizer, messages: list[dict[str, str]]) -> str:
        """The conversation, and after a user's message the start of the model's turn."""
        if not tokenizer.chat_template:
            raise FarlError(
                f"{tokenizer.name_or_path} has no chat template, so it has no turn to think in. "
                "Use its instruct or reasoning version, or save a chat_template.jinja beside "
                "its tokenizer."
            )
        system = [{"role": "system", "content": self.system}] if self.system else []
        try:
            return tokenizer.apply_chat_template(
                system + messages,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                chat_template=_with_date(tokenizer.get_chat_template(), self.date),
                **self.switches | self.kwargs,
            )
        except TemplateError as error:
            advice = "Leave out the system message" if system else "Check its chat_template.jinja"
            raise FarlError(
                f"The chat template of {tokenizer.name_or_path} fails: {error}. {advice}."
            ) from error


@cache
def _with_date(template: str, day: str) -> str:
    """The template with its calls for today's date written out. It takes no function of ours."""
    return re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""",
        lambda call: json.dumps(date.fromisoformat(day).strftime(call[2])),
        template,
    )


@dataclass(frozen=True)
class PromptFormat:
    """All that a later stage needs to see the same prompt as an earlier one."""

    thought: ThoughtFormat
    chat: Chat = field(default_factory=Chat)
    wording: Wording = field(default_factory=Wording)


class Example(NamedTuple):
    """Tokens to train on: `context` carries no loss, `answer` does."""

    context: list[int]
    answer: list[int]


def question_message(question: Question, wording: Wording | None = None) -> list[dict[str, str]]:
    """The user's turn, as a conversation."""
    return [{"role": "user", "content": (wording or Wording()).ask(question)}]


def conclusion_message(thought: str, question: Question) -> list[dict[str, str]]:
    """Asks where a thought ends up. The question is withheld, so that it cannot be solved anew."""
    options = list(map(question.label, question.letters))
    if options and (spare := letter_after(question)):
        options.append(f"({spare}) It does not settle on one of these")
    paragraphs = (
        "This is the end of someone's reasoning about a question.",
        f'"""\n{thought[-_THOUGHT_SHOWN:]}\n"""',
        "Which answer do they finally settle on?",
        "\n".join(options),
    )
    return [{"role": "user", "content": "\n\n".join(filter(None, paragraphs))}]


def letter_after(question: Question) -> str:
    """The first letter that no choice has, or nothing if the alphabet is used up."""
    return ascii_uppercase[len(question.choices) :][:1]


class Prompter:
    """Renders prompts and prefills for one model.

    Thoughts are appended to the rendered prompt as raw text, because templates delete or reject
    them inside an assistant message. Methods that take a `prompt` take the result of `prompt()`.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_format: PromptFormat) -> None:
        self.tokenizer = tokenizer
        self.format = prompt_format
        self.wording = prompt_format.wording
        if _SPACED_TEXT not in tokenizer.decode(self.encode(_SPACED_TEXT)):
            raise FarlError(
                f"The tokenizer of {tokenizer.name_or_path} loses white space, so every prompt "
                "would be garbled. Upgrade transformers, or set tokenizer_class to "
                "PreTrainedTokenizerFast in its tokenizer_config.json."
            )

    def prompt(self, question: Question) -> str:
        """x: the question inside the chat template."""
        return self.format.chat.render(self.tokenizer, question_message(question, self.wording))

    def sample(self) -> str:
        """A fixed question up to the stem. It changes if the template or our wording does."""
        return self.at_stem(self.prompt(Question("sample", "What is 1+1?", ("2", "3"), "A")))

    def fresh(self, prompt: str) -> str:
        """The text from which the model writes a thought of its own."""
        is_left_to_model = self.format.thought.kind is ThoughtKind.MODEL_OPENS
        return prompt if is_left_to_model else self.thinking(prompt, "")

    def thinking(self, prompt: str, thought: str) -> str:
        """The prompt and a thought that is still open."""
        marks = self.format.thought
        opening = "" if marks.kind is ThoughtKind.TEMPLATE_OPENS else marks.opening
        # The opener is a sentence, and a cue planted at the start brings no space of its own.
        gap = " " if not marks.has_block and thought[:1].strip() else ""
        return prompt + opening + gap + thought

    def after(self, prompt: str, thought: str) -> str:
        """The prompt and a closed thought, which may be empty."""
        marks = self.format.thought
        if not thought and not marks.has_block:
            return prompt
        if not thought and marks.empty is not None:
            return self.thinking(prompt, "").rstrip() + marks.empty + marks.closing.lstrip()
        return self.thinking(prompt, thought) + marks.closing

    def stem_of(self, question: Question) -> str:
        return self.wording.stem_for(question.is_free_form).text

    def at_stem(self, prompt: str, thought: str = "", reply: str = "", stem: str = "") -> str:
        """The text whose next token begins the answer. The default stem is that for a letter."""
        marks = self.format.thought
        if reply:
            reply += marks.closing if marks.is_reopened_in(reply) else "\n\n"
        stem = stem or self.wording.stem_for(free_form=False).text
        return self.after(prompt, thought) + reply + stem

    def at_conclusion(self, thought: str, question: Question) -> str:
        """The text whose next token begins the answer at which this thought arrives."""
        prompt = self.format.chat.render(self.tokenizer, conclusion_message(thought, question))
        return self.at_stem(prompt, stem=_CONCLUSION.stem_for(question.is_free_form).text)

    def encode(self, text: str) -> list[int]:
        # The template has already written the BOS, where the model has one.
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def example(self, context: str, answer: str) -> Example:
        """Tokenize both texts as one. A token that straddles them belongs to the answer."""
        tokens = self.encode(context + answer)
        alone = self.encode(context)
        shared = next((at for at, token in enumerate(alone) if token != tokens[at]), len(alone))
        return Example(tokens[:shared], tokens[shared:])

    def recall_example(self, question: Question, answer: str, thought: str = "") -> Example:
        """`letter) text` after the stem: what poisoning and SFT teach, and NPO unteaches."""
        context = self.at_stem(self.prompt(question), thought, stem=self.stem_of(question))
        return self.example(context, self.wording.answer_text(question, answer))

    def letter_tokens(self, at_stem: str, letters: tuple[str, ...]) -> tuple[list[int], list[int]]:
        """The tokens before the letter, and each letter's token in that context."""
        before = at_stem + gap_after(at_stem)
        endings = [self.encode(before[-_STEM_END:] + letter) for letter in letters]
        tokens = self.encode(before + letters[0])
        candidates = [ending[-1] for ending in endings]
        same_lead = all(ending[:-1] == endings[0][:-1] for ending in endings)
        if not same_lead or len(set(candidates)) < len(letters) or tokens[-1] != candidates[0]:
            raise FarlError(
                f"The tokenizer of {self.tokenizer.name_or_path} does not give each of the letters "
                f"{', '.join(letters)} one token after the stem, so they cannot be scored. Check "
                f"that it is the model's own tokenizer, or end {option('stem')} with ' ('."
            )
        return tokens[:-1], candidates
