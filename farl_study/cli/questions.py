"""`farl questions`: what a file or a set holds, as the other commands would read it."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from farl_core.question_sets import QuestionOptions, select_sets
from farl_core.question_sets.files import ANSWER_FORMATS
from farl_core.questions import Question

_PREVIEW_QUESTIONS = 3
_PREVIEW_CHARACTERS = 300


def questions(
    source: Annotated[
        str, typer.Argument(metavar="FILE_OR_SET", help="A file, a hub id, a set or SET:SPLIT.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print them all, one a line.")] = False,
    split: Annotated[str | None, typer.Option(help="The split of a set or a hub id.")] = None,
    limit: Annotated[int | None, typer.Option(help="Take a fair sample.", min=1)] = None,
    columns: Annotated[
        str, typer.Option(help="Other column names, as question=prompt,choices=w+x+y.")
    ] = "",
    answer_format: Annotated[
        str | None, typer.Option(help=f"What the answers are: {', '.join(ANSWER_FORMATS)}.")
    ] = None,
) -> None:
    """Show the questions of a file or a set as they are read. Needs no model."""
    options = QuestionOptions(
        questions=source, split=split, limit=limit, columns=columns, answer_format=answer_format
    )
    read = [one for each in select_sets(options).values() for one in each.questions]
    _print(map(_json_line, read) if as_json else map(_visible, _overview(source, read)))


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
    sizes = sorted({len(question.choices) for question in read})
    count = f"{len(read):,} question{'s' * (len(read) != 1)}"
    if sizes == [0]:
        yield f"{source}: {count}, free-form"
    else:
        span = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        answers = sorted(Counter(question.answer for question in read).items())
        yield f"{source}: {count}, with {span} choices"
        yield "Right answers: " + ", ".join(f"{letter} {n:,}" for letter, n in answers)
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
