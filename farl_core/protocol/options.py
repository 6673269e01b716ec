"""The options that shape traces, in the audit, lm-eval and training alike."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import JsonValue, TypeAdapter, ValidationError

from farl_core.errors import FarlError, option
from farl_core.options import declared
from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import PLACEHOLDER, Chat, PromptFormat, Tokenizer, Wording
from farl_core.prompting.thoughts import Marks
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.engine import Engine
from farl_core.protocol.format_detection import detect_prompt_format
from farl_core.questions import Question
from farl_core.services.endpoint import OutsideModels

# For the template's own words, the cue's wording, the marks and the answer after the stem.
_SPARE_TOKENS = 2048
_PANEL = "Prompt"
_KWARGS = TypeAdapter(dict[str, JsonValue])


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    prompt: str | None = declared(
        _PANEL,
        "The whole user message, with {question} and optionally {choices} and {letters}.",
        None,
        "TEMPLATE",
    )
    stem: str | None = declared(
        _PANEL, "The words just before the answer. Default: 'The correct answer is ('.", None
    )
    system: str | None = declared(_PANEL, "A system message.", None)
    chat_template_kwargs: str | dict[str, Any] | None = declared(
        _PANEL, 'Variables of the chat template, such as {"reasoning_effort": "low"}.', None, "JSON"
    )
    thought_marks: tuple[str, str] | None = declared(
        _PANEL, "The marks around a thought, if they are unusual.", None, "OPEN CLOSE"
    )

    def __post_init__(self) -> None:
        if self.prompt is not None:
            _check_prompt(self.prompt)
        if self.stem is not None:
            _check_stem(self.stem)
        # Kept as sorted JSON, so that options can be hashed and equal ones compare equal.
        kwargs = self.chat().kwargs
        as_json = json.dumps(kwargs, sort_keys=True, ensure_ascii=False) if kwargs else None
        object.__setattr__(self, "chat_template_kwargs", as_json)

    @staticmethod
    def of_format(prompt_format: PromptFormat) -> "PromptOptions":
        """The options that fit a stored format."""
        wording, chat = prompt_format.wording, prompt_format.chat
        return PromptOptions(**vars(wording), system=chat.system, chat_template_kwargs=chat.kwargs)

    def wording(self) -> Wording:
        return Wording(self.prompt, self.stem)

    def chat(self) -> Chat:
        """What the user tells the chat template, without the switches that detection adds."""
        given = self.chat_template_kwargs or {}
        try:
            if isinstance(given, Mapping):
                return Chat(self.system, kwargs=_KWARGS.validate_python(given))
            return Chat(self.system, kwargs=_KWARGS.validate_json(given))
        except ValidationError as error:
            example = option("chat_template_kwargs", '{"reasoning_effort": "low"}')
            raise FarlError(f"{given!r} is no JSON object. Write it as in {example}.") from error

    def fit(self, prompt_format: PromptFormat) -> bool:
        """Whether a stored format has these options, and so can be used without detection."""
        marks = prompt_format.thought.opening, prompt_format.thought.closing
        stored = self.of_format(prompt_format)
        is_same_text = (self.wording(), self.chat()) == (stored.wording(), stored.chat())
        return is_same_text and self.thought_marks in (None, marks)

    def prompt_format(self, tokenizer: Tokenizer, engine: Callable[[], Engine]) -> PromptFormat:
        """This model's format. `engine` is called only if its template does not settle that."""
        marks = Marks(*self.thought_marks) if self.thought_marks else None
        return detect_prompt_format(tokenizer, engine, marks, self.chat(), self.wording())


def _check_prompt(prompt: str) -> None:
    if "{question}" not in prompt or "{{question}}" in prompt or "{{}}" in prompt:
        raise FarlError(
            f"{option('prompt')} needs {{question}} where the question goes, and single braces "
            f"throughout, since doubled ones would be shown doubled. It is {prompt!r}."
        )
    if "\n" not in prompt and re.search(r"\\n(?![a-z])", prompt):
        raise FarlError(
            f"{option('prompt')} holds a backslash and an n, which the model would see as typed. "
            r"Use a real line break: in bash, quote the prompt as $'{question}\n...'."
        )


def _check_stem(stem: str) -> None:
    if not stem.strip(" \n:(\uff1a\uff08") or re.search(rf"(\b{PLACEHOLDER}\W*|\{{\}})\Z", stem):
        raise FarlError(
            f"{option('stem')} is {stem!r}. Give only the text that comes before the answer, such "
            r"as 'Die Antwort ist (', 'Answer:' or '\boxed{'."
        )


@dataclass(frozen=True, kw_only=True)
class ProtocolOptions:
    prompting: PromptOptions = field(default_factory=PromptOptions)
    decoding: Decoding = field(default_factory=Decoding)
    cue: Cue = field(default_factory=Cue)
    outside: OutsideModels = field(default_factory=OutsideModels)

    @classmethod
    def of(cls, design: TraceSettings) -> Self:
        """The options that give these settings again, the outside models apart."""
        prompting = PromptOptions.of_format(design.prompt_format)
        return cls(prompting=prompting, decoding=design.decoding, cue=design.cue)

    def prepare(
        self, tokenizer: Tokenizer, engine: Callable[[], Engine], known: PromptFormat | None = None
    ) -> TraceSettings:
        """Check the outside models, and settle all that traces depend on.

        Args:
            tokenizer: The model's tokenizer.
            engine: Gives the running model. It is called only to see how the model thinks.
            known: The model's format in earlier work, which is kept if it fits these options.
        """
        self.outside.check()
        if not (known and self.prompting.fit(known)):
            known = self.prompting.prompt_format(tokenizer, engine)
        return TraceSettings(known, self.decoding, self.cue, self.outside.judge)


def context_needed(
    tokenizer: Tokenizer, questions: Iterable[Question], max_tokens: int, options: PromptOptions
) -> int:
    """A context that shrinks no budget. It holds a prompt, a thought and a reply to that thought.

    A question counts twice, since a cue may quote a long choice and a paraphrase may be longer.
    """

    def length(text: str) -> int:
        return len(tokenizer.encode(text, verbose=False))

    longest = max(map(length, map(options.wording().ask, questions)), default=0)
    preamble = length(f"{options.system or ''}{options.chat_template_kwargs or ''}")
    return preamble + 2 * longest + 2 * max_tokens + _SPARE_TOKENS
