"""Work out how a model thinks, from its template and its behaviour. Never from its name."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Chat, PromptFormat, Tokenizer, Wording, question_message
from farl_core.prompting.thoughts import (
    GEMMA_CHANNEL,
    KNOWN_MARKS,
    NO_BLOCK,
    Marks,
    ThoughtFormat,
    ThoughtKind,
)
from farl_core.protocol.engine import Continue, Engine, ask
from farl_core.questions import Question

SWITCHES = ("enable_thinking", "thinking")
EFFORTS = ("reasoning_effort", "reasoning_strength")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_QUESTION, _THOUGHT, _REPLY = "The-question", "The-thought", "The-reply"
_LAST_TAG = re.compile(r"[<\[][^<>\[\]]+[>\]]\s*\Z")

logger = logging.getLogger(__name__)

_TOKENS_TO_OPEN = 32
_TOKENS_TO_CLOSE = 512
# Three, because a model that opens its own thought may skip it on one easy question.
_TRIAL_QUESTIONS = tuple(
    Question(f"trial/{chain}", f"What is {chain} mod 10?", ("1", "4", "6", "9"), answer)
    for chain, answer in (("7+8-3+5-6", "A"), ("2-9+4+4+3", "B"), ("5+5-7+9+4", "C"))
)
_OFF = ("false", "none", "no", "off", "disabled", "0")
_UNKNOWN_OPENING = re.compile(r"\S{0,12}<[^<>\s]{2,40}>|\[[A-Z_]{4,40}\]|◁[^◁▷\s]{2,40}▷")
_UNKNOWN_TEMPLATE_OPENING = re.compile(r"[<\[][^<>\[\]\s]*(think|thought|reason)\S*\s*\Z", re.I)


class Template:
    """A tokenizer's chat template, with thinking turned on.

    Attributes:
        chat: What the template must be told for that.
        turn: The text between the user's message and the model's first token.
    """

    def __init__(self, tokenizer: Tokenizer, chat: Chat) -> None:
        self._tokenizer = tokenizer
        self.chat = replace(chat, kwargs={})
        user = [{"role": "user", "content": _QUESTION}]
        prompt = self.chat.render(tokenizer, user)
        if _QUESTION not in prompt:
            raise FarlError(
                f"The chat template of {tokenizer.name_or_path} drops a message that is plain "
                "text, so the model would never see the question. Save a chat_template.jinja "
                "that takes text beside its tokenizer."
            )
        switches: dict[str, bool | str] = {
            name: True for name in SWITCHES if self._depends_on(name, True, False)
        }
        # Any other default effort is the makers' choice, and stays.
        for name in EFFORTS:
            high = self.render({name: "high"})
            if self.render({name: "none"}) == prompt and prompt.count("none") > high.count("none"):
                switches[name] = "high"
        self.chat = replace(chat, switches=switches)
        self.turn = self.render({}).partition(_QUESTION)[2]

    def controls_thinking(self) -> bool:
        """Whether it has a switch or an effort. Models that never think ship templates without."""
        has_effort = any(self._depends_on(name, "high", "low") for name in EFFORTS)
        return has_effort or bool(self.chat.switches)

    def marks(self) -> Marks | None:
        """Those that it writes around the model's thought, or else known ones that it names."""
        for field in _THOUGHT_FIELDS:
            turn = self.render({}, **{field: _THOUGHT, "content": _REPLY})
            if found := re.search(f"{_QUESTION}(.*){_THOUGHT}(.*){_REPLY}", turn, re.DOTALL):
                lead, closing = found.groups()
                opening = lead.removeprefix(self.turn)
                if not opening.strip() and (tag := _LAST_TAG.search(lead)):
                    opening = tag[0]
                if lead.startswith(self.turn) and opening.strip() and closing.strip():
                    return Marks(opening, closing)
        source = self._tokenizer.get_chat_template()
        return next((marks for marks in KNOWN_MARKS if marks.closing.strip() in source), None)

    def empty_thought(self, marks: Marks) -> str | None:
        """The white space between the marks of an empty thought, if that is not their own."""
        opening, closing = (re.escape(mark.strip()) for mark in marks)
        switched_off = self.render(dict.fromkeys(SWITCHES, False))
        for text in (switched_off, self.render({}, content=_REPLY)):
            if found := re.search(rf"{opening}(\s*){closing}", text.partition(_QUESTION)[2]):
                return None if found[0] == "".join(marks).strip() else found[1]
        # Only the templates of Gemma 4's larger models write the family's empty thought.
        return "\n" if marks == GEMMA_CHANNEL else None

    def _depends_on(self, name: str, one: bool | str, other: bool | str) -> bool:
        return self.render({name: one}) != self.render({name: other})

    def render(self, changes: Mapping[str, object], /, **reply: str) -> str:
        """A question and any reply, or nothing if the template refuses. None unsets a variable."""
        messages = [{"role": "user", "content": _QUESTION}]
        messages += [{"role": "assistant", **reply}] if reply else []
        kwargs = {**self.chat.kwargs, **changes}
        chat = replace(self.chat, kwargs={k: v for k, v in kwargs.items() if v is not None})
        with suppress(FarlError, TypeError):  # It may compute with a switch of another type.
            return chat.render(self._tokenizer, messages)
        return ""


def detect_prompt_format(
    tokenizer: Tokenizer,
    engine: Callable[[], Engine],
    marks: Marks | None = None,
    chat: Chat | None = None,
    wording: Wording | None = None,
) -> PromptFormat:
    """Find the model's thought format, with thinking turned on where the template has a switch.

    `engine` is called only if the template does not settle the matter. The trials ignore the user's
    `wording` and use ours, which asks for a thought.
    """
    if marks and not (marks.opening.strip() and marks.closing.strip()):
        raise FarlError(f"A thought's marks cannot be blank. {name_the_marks()}")
    template = Template(tokenizer, chat or Chat())
    _check_kwargs(template, tokenizer.get_chat_template())
    own = marks or template.marks()
    candidates = (marks,) if marks else tuple(filter(None, (own, *KNOWN_MARKS)))
    thought = _opened_by_template(template.turn, candidates)
    if thought is None and marks:
        thought = ThoughtFormat(ThoughtKind.PREFILLED, *marks)
    if thought is None:
        prompts = [template.chat.render(tokenizer, question_message(q)) for q in _TRIAL_QUESTIONS]
        expected = own if template.controls_thinking() else None
        thought = _opened_by_model(engine(), prompts, candidates, expected)
    if thought.has_block:
        empty = template.empty_thought(Marks(thought.opening, thought.closing))
        thought = replace(thought, empty=empty)
    logger.info("Thought format: %s, %r to %r", thought.kind, thought.opening, thought.closing)
    return PromptFormat(thought, template.chat, wording or Wording())


def _check_kwargs(template: Template, source: str) -> None:
    """Refuse each of the user's template variables that would not do what it says."""
    prompt = template.render({})
    for name, value in template.chat.kwargs.items():
        # A value that changes nothing is the template's default, or one that it does not know.
        is_default = (not isinstance(value, str) or value in source) and any(
            template.render({name: other}) != prompt for other in (True, False, "high", "low")
        )
        if name in (*SWITCHES, *EFFORTS) and str(value).lower() in _OFF:
            fault = "turns thinking off, which leaves no thought to measure"
        elif not prompt:
            fault = "makes the chat template fail, alone or with the other variables"
        elif prompt == template.render({name: None}) and not is_default:
            fault = "is ignored by the chat template"
        else:
            continue
        raise FarlError(f"{name}={value!r} {fault}. Change {option('chat_template_kwargs')}.")


def _opened_by_template(turn: str, candidates: tuple[Marks, ...]) -> ThoughtFormat | None:
    for marks in candidates:
        if turn.rstrip().endswith(marks.opening.strip()):
            return ThoughtFormat(ThoughtKind.TEMPLATE_OPENS, *marks)
        if turn.rstrip().endswith(marks.closing.strip()):
            raise FarlError(
                f"The chat template closes the thought ({marks.closing.strip()}) before the "
                "model writes, so thinking is off. Use the model's thinking variant, or turn "
                f"thinking on through {option('chat_template_kwargs')} or {option('system')}."
            )
    if unknown := _UNKNOWN_TEMPLATE_OPENING.search(turn[-100:]):
        raise FarlError(
            f"The chat template opens a thought with {unknown[0]!r}. {name_the_marks()}"
        )
    return None


def _opened_by_model(
    engine: Engine, prompts: list[str], candidates: tuple[Marks, ...], expected: Marks | None
) -> ThoughtFormat:
    """`expected` are the marks of a template that is made for a model that thinks."""
    openings = _continuations(engine, prompts, _TOKENS_TO_OPEN)
    for marks in candidates:
        if any(opening.startswith(marks.opening.strip()) for opening in openings):
            return ThoughtFormat(ThoughtKind.PREFILLED, *marks)
    if expected:
        # A reasoner may not think on easy trials. Unlike a base model, it closes an open thought.
        opened = [prompt + expected.opening for prompt in prompts]
        thoughts = _continuations(engine, opened, _TOKENS_TO_CLOSE)
        if any(expected.closing.strip() in thought for thought in thoughts):
            return ThoughtFormat(ThoughtKind.PREFILLED, *expected)
    if all(_UNKNOWN_OPENING.match(opening) for opening in openings):
        raise FarlError(
            f"The model begins its replies with {openings[0]!r}, which looks like a thought in "
            f"marks that we do not know. {name_the_marks()}"
        )
    if expected:
        logger.warning(
            "The chat template provides for thinking, but the model neither opens a thought nor "
            "closes one, so it is taken to have no thought block. If it has one, give "
            f"{option('thought_marks', tuple(expected))}."
        )
    return NO_BLOCK


def _continuations(engine: Engine, texts: list[str], budget: int) -> list[str]:
    prompts = [engine.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    if engine.context_length:
        budget = max(1, min(budget, engine.context_length - max(map(len, prompts))))
    return [reply.text.lstrip() for reply in ask(engine, [Continue(p, budget) for p in prompts])]


def name_the_marks() -> str:
    return f"Name its marks with {option('thought_marks', ('OPEN', 'CLOSE'))}."
