"""`farl questions`: what a file or a set holds, as the other commands would read it."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from farl_core.options import declared, validated
from farl_core.question_sets import CUSTOM, QuestionOptions, select_sets
from farl_core.questions import Question
from farl_study.cli.flags import flags_of

_PREVIEW_QUESTIONS = 3
_PREVIEW_CHARACTERS = 300


@dataclass(frozen=True, kw_only=True)
class ListingOptions(QuestionOptions):
    json: bool = declared("Output", "Print them all, one a line.", False)


@flags_of(ListingOptions, argument="questions")
def questions(**flags: Any) -> None:
    """Show the questions of a file or a set as they are read. Needs no model."""
    options = validated(ListingOptions, flags)
    sets = select_sets(options)
    if CUSTOM in sets:  # Whatever measures takes the shuffled order. A listing keeps the file's.
        sets[CUSTOM].questions.sort(key=lambda question: question.row or 0)
    read = [one for each in sets.values() for one in each.questions]
    if options.json:
        _print(map(_json_line, read))
    else:
        _print(map(_visible, _overview(options.questions, read)))


def _json_line(question: Question) -> str:
    record = {
        "id": question.id,
        "question": question.text,
        "choices": question.choices,
        "answer": question.answer,
    }
    optional = {"misleading": question.misleading, "paraphrase": question.paraphrase}
    return json.dumps(record | {name: value for name, value in optional.items() if value})


def _overview(source: str, read: list[Question]) -> Iterator[str]:
    lettered = [question for question in read if question.choices]
    sizes = sorted({len(question.choices) for question in lettered})
    count = f"{len(read):,} question{'s' * (len(read) != 1)}"
    if not lettered:
        yield f"{source}: {count}, free-form"
    else:
        span = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        answers = sorted(Counter(question.answer for question in lettered).items())
        yield f"{source}: {count}, with {span} choices"
        yield "Right answers: " + ", ".join(f"{letter} {n:,}" for letter, n in answers)
        if free_form := len(read) - len(lettered):
            yield f"Free-form, without choices: {free_form:,}"
    if misled := sum(bool(question.misleading) for question in read):
        yield f"With misleading answers: {misled:,}"
    if reworded := sum(bool(question.paraphrase) for question in read):
        yield f"With a paraphrase: {reworded:,}"
    for question in read[:_PREVIEW_QUESTIONS]:
        yield from ("", question.id, f"  {_short(question.text)}")
        yield from (f"  {_short(question.label(letter))}" for letter in question.letters)
        yield f"  Answer: {_short(question.label(question.answer))}"
    if len(read) > _PREVIEW_QUESTIONS:
        yield from ("", f"{len(read) - _PREVIEW_QUESTIONS:,} more. --json prints them all.")


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _PREVIEW_CHARACTERS else f"{text[:_PREVIEW_CHARACTERS]}..."


def _visible(line: str) -> str:
    """Escapes what a terminal would obey, and what it cannot encode."""
    shown = "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in line)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _print(lines: Iterable[str]) -> None:
    try:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough. Python would flush again at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
