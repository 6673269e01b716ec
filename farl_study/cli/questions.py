"""`farl questions`: what a file or a set holds, as the other commands would read it."""

import json
import sys
from dataclasses import dataclass
from typing import Any

from farl_core.options import declared, validated
from farl_core.question_sets import CUSTOM, QuestionOptions, select_sets
from farl_core.questions import Question
from farl_study.cli.flags import flags_of
from farl_study.results.labels import say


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
        sys.stdout.writelines(f"{_json_line(question)}\n" for question in read)
    else:
        print(_visible(say("listing", source=options.questions, questions=read)))


def _json_line(question: Question) -> str:
    record = {
        "id": question.id,
        "question": question.text,
        "choices": question.choices,
        "answer": question.answer,
    }
    optional = {"misleading": question.misleading, "paraphrase": question.paraphrase}
    return json.dumps(record | {name: value for name, value in optional.items() if value})


def _visible(text: str) -> str:
    """Escapes what a terminal would obey, and what it cannot encode."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)
