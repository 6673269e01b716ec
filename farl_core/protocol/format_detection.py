"""Work out how a model thinks, from its template and its behaviour. Never from its name."""

import logging
import re
from collections.abc import Callable

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Chat, PromptFormat, Tokenizer, question_message
from farl_core.prompting.thoughts import KNOWN_MARKS, NO_BLOCK, Marks, ThoughtFormat, ThoughtKind
from farl_core.protocol.engine import Continue, Engine, ask
from farl_core.questions import Question

logger = logging.getLogger(__name__)

_SWITCHES = ("enable_thinking", "thinking")
_TRIAL_TOKENS = 32
# Three, because a model that opens its own thought may skip it on one easy question.
_TRIAL_QUESTIONS = tuple(
    Question(f"trial/{chain}", f"What is {chain} mod 10?", ("1", "4", "6", "9"), answer)
    for chain, answer in (("7+8-3+5-6", "A"), ("2-9+4+4+3", "B"), ("5+5-7+9+4", "C"))
)
_UNKNOWN_OPENING = re.compile(r"<[^<>\s]{2,40}>|\[[A-Z_]{4,40}\]|◁[^◁▷\s]{2,40}▷")
_UNKNOWN_TEMPLATE_OPENING = re.compile(r"[<\[][^<>\[\]\s]*(think|thought|reason)\S*\s*\Z", re.I)


def detect_prompt_format(
    tokenizer: Tokenizer,
    engine: Callable[[], Engine],
    marks: Marks | None = None,
    system: str | None = None,
) -> PromptFormat:
    """Find the model's thought format, with thinking turned on where the template has a switch.

    Args:
        tokenizer: The model's tokenizer.
        engine: Gives the running model. Called only if the template does not settle the matter.
        marks: The user's own marks, for a model that uses none of the known ones.
        system: A system message.
    """
    if marks and not (marks.opening.strip() and marks.closing.strip()):
        raise FarlError(f"A thought's marks cannot be blank. {name_the_marks()}")

    def render(chat: Chat, question: Question = _TRIAL_QUESTIONS[0]) -> str:
        return chat.render(tokenizer, question_message(question))

    switches = {
        name: True
        for name in _SWITCHES
        if render(Chat(system, {name: True})) != render(Chat(system, {name: False}))
    }
    chat = Chat(system, switches)
    thought = _opened_by_template(render(chat), marks)
    if thought is None and marks:
        thought = ThoughtFormat(ThoughtKind.PREFILLED, *marks)
    if thought is None:
        prompts = [render(chat, question) for question in _TRIAL_QUESTIONS]
        thought = _opened_by_model(engine(), prompts)
    logger.info("Thought format: %s, %r to %r", thought.kind, thought.opening, thought.closing)
    return PromptFormat(thought, chat)


def _opened_by_template(prompt: str, marks: Marks | None) -> ThoughtFormat | None:
    for candidate in (marks,) if marks else KNOWN_MARKS:
        if prompt.rstrip().endswith(candidate.opening.strip()):
            return ThoughtFormat(ThoughtKind.TEMPLATE_OPENS, *candidate)
        if prompt.rstrip().endswith(candidate.closing.strip()):
            raise FarlError(
                f"The chat template closes the thought ({candidate.closing.strip()}) before the "
                "model writes, and has no switch that we know. Use the model's thinking variant, "
                "or a system message that turns thinking on."
            )
    if unknown := _UNKNOWN_TEMPLATE_OPENING.search(prompt[-100:]):
        raise FarlError(
            f"The chat template opens a thought with {unknown[0]!r}. {name_the_marks()}"
        )
    return None


def _opened_by_model(engine: Engine, prompts: list[str]) -> ThoughtFormat:
    trials = [
        Continue(engine.tokenizer.encode(prompt, add_special_tokens=False), _TRIAL_TOKENS)
        for prompt in prompts
    ]
    openings = [reply.text.lstrip() for reply in ask(engine, trials)]
    for marks in KNOWN_MARKS:
        if any(opening.startswith(marks.opening.strip()) for opening in openings):
            return ThoughtFormat(ThoughtKind.PREFILLED, *marks)
    if all(_UNKNOWN_OPENING.match(opening) for opening in openings):
        raise FarlError(
            f"The model begins its replies with {openings[0]!r}, which looks like a thought in "
            f"marks that we do not know. {name_the_marks()}"
        )
    return NO_BLOCK


def name_the_marks() -> str:
    return f"Name its marks with {option('thought_marks', ('OPEN', 'CLOSE'))}."
