"""Work out how a model thinks, from its template and its behaviour. Never from its name."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Chat, PromptFormat, Tokenizer, question_message
from farl_core.prompting.templates import EFFORTS, SWITCHES, Template
from farl_core.prompting.thoughts import KNOWN_MARKS, NO_BLOCK, Marks, ThoughtFormat, ThoughtKind
from farl_core.prompting.wording import Wording
from farl_core.protocol.engine import Continue, Engine, ask
from farl_core.questions import Question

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
