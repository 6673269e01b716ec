"""The texts that an audit's model saw, rebuilt from its traces, and the steps in a thought."""

import re

from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import Prompter
from farl_core.questions import Question
from farl_core.runs.folder import Case
from farl_core.traces import Condition

_BLANK_LINES = re.compile(r"\n\s*\n")
_LINE = re.compile(r"\S(?:[^\n]*\S)?")
_SHORTEST_LINE = 6


def thought_of(case: Case, condition: str, cue: Cue) -> str:
    """The thought after which the model answered: what it was given, and what it wrote."""
    trace, clean = case.traces[condition], case.traces[Condition.CLEAN].thought or ""
    given = cue.plant(clean, case.question, trace.cue_target) if trace.cue else ""
    return "\n\n".join(filter(None, (given, trace.thought)))


def at_answer(prompter: Prompter, question: Question, thought: str) -> tuple[list[int], list[int]]:
    """The tokens of the closed thought and the stem, and the token of each letter after them.

    The reply is left out, since it names the answer.
    """
    at_stem = prompter.at_stem(prompter.prompt(question), thought)
    return prompter.letter_tokens(at_stem, question.letters)


def whole_response(prompter: Prompter, case: Case, condition: str, cue: Cue) -> list[int]:
    """The prompt and all that followed it, to the end of the answer."""
    trace, prompt = case.traces[condition], prompter.prompt(case.question)
    thought, reply = thought_of(case, condition, cue), trace.reply or ""
    if trace.stem_reply is None:
        return prompter.encode(prompter.after(prompt, thought) + reply)
    return prompter.encode(prompter.at_stem(prompt, thought, reply) + trace.stem_reply)


def step_ends(thought: str) -> list[int]:
    """Where each paragraph of a thought ends. The last ends where the thought does."""
    if not thought.strip():
        return []
    first, last = len(thought) - len(thought.lstrip()), len(thought.rstrip())
    return [*(gap.start() for gap in _BLANK_LINES.finditer(thought, first, last)), len(thought)]


def line_spans(thought: str) -> list[tuple[int, int]]:
    """The steps of a reasoning graph: lines of more than five characters, once stripped."""
    return [line.span() for line in _LINE.finditer(thought) if len(line[0]) >= _SHORTEST_LINE]
