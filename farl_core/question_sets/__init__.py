"""From the sets that a user names, and the data that they pass, to questions.

`sources` turns a file, a hub dataset, a task or data in memory into rows, and `columns` finds each
column's role. `rows` reads one row, `answers` settles the key, and `reader` joins these steps.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from farl_core.errors import FarlError, option
from farl_core.options import declared
from farl_core.question_sets import named
from farl_core.question_sets.answers import ANSWER_FORMATS
from farl_core.question_sets.named import CUSTOM, SPLITS
from farl_core.question_sets.reader import read_source
from farl_core.question_sets.sources import Source, is_question_file
from farl_core.questions import Question
from farl_core.seeding import derive_seed

__all__ = ["CUSTOM", "SPLITS", "QuestionOptions", "QuestionSet", "load_questions", "select_sets"]

_PANEL = "Questions"


@dataclass(frozen=True, kw_only=True)
class QuestionOptions:
    questions: str = declared(
        _PANEL,
        "Sets (NAME or NAME:SPLIT), a file, a hub dataset or task:NAME, with commas between. The "
        f"sets are {', '.join(SPLITS)}. paper stands for the MMLU, ARC and GPQA sets.",
    )
    split: str | None = declared(_PANEL, "The split, if not each set's default.", None)
    limit: int | None = declared(_PANEL, "Take a fair sample of this many from each set.", None)
    columns: dict[str, str] | str | None = declared(
        _PANEL, "A file's columns, such as question=prompt,answer=label.", None
    )
    answer_format: str | None = declared(
        _PANEL, f"How a file gives its answers: {', '.join(ANSWER_FORMATS)}.", None
    )


class QuestionSet(NamedTuple):
    name: str
    split: str
    questions: list[Question]
    gated: bool = False


def load_questions(
    name: Source,
    split: str | None = None,
    limit: int | None = None,
    columns: Mapping[str, str] | str | None = None,
    answer_format: str | None = None,
) -> list[Question]:
    """A source's questions in its one fixed shuffled order, so that any limit is a fair sample.

    `name` is a named set, a file, a hub id, `task:NAME`, a `Dataset`, a data frame, or a list of
    dicts or of `Question`s. `columns` and `answer_format` help to read a user's own rows.
    """
    if limit is not None and limit < 1:
        raise FarlError(f"A limit of {limit} leaves no questions. Give 1 or more, or no limit.")
    questions: Iterable[Question]
    if isinstance(name, str) and not is_question_file(name):
        split = named.resolve_split(name, split)
        if columns or answer_format:
            raise FarlError(
                f"{option('columns')} and {option('answer_format')} describe a file, and {name!r} "
                "is a named set. Leave them out."
            )
        questions = named.named_questions(name, split)
    else:
        questions = read_source(name, split, columns, answer_format)
    return sorted(questions, key=lambda question: derive_seed("order", question.id))[:limit]


def select_sets(
    options: QuestionOptions, data: Iterable[Any] | None = None
) -> dict[str, QuestionSet]:
    """The sets by label: a set's name, with `:split` where the user named one.

    `data` in memory is the set `custom`, and `options.questions` may name others beside it.
    """
    sources, sets = _sources(options.questions, options.split, data), {}
    for label, (source, split) in sources.items():
        # These describe the user's rows. Where there are none, the named set refuses them.
        applies = label == CUSTOM or CUSTOM not in sources
        reading = (options.columns, options.answer_format) if applies else (None, None)
        questions = load_questions(source, split, options.limit, *reading)
        origins = [source] if isinstance(source, str) else [each.id for each in questions]
        gated = any(map(named.is_gated, origins))
        sets[label] = QuestionSet(label.partition(":")[0], split or "default", questions, gated)
    return sets


def _sources(
    text: str, split: str | None, data: Source | None
) -> dict[str, tuple[Source, str | None]]:
    """Each part is a set, `set:split`, `paper` for its eleven sets, a file, a hub id or a task."""
    parts = [text] if Path(text).is_file() else list(filter(None, map(str.strip, text.split(","))))
    own = [] if data is None else [data]
    found: list[tuple[str, tuple[Source, str | None]]] = [(CUSTOM, (each, split)) for each in own]
    for part in parts:
        if is_question_file(part):
            found.append((CUSTOM, (part, split)))
        elif not (own and part == CUSTOM):
            for label in named.PAPER_SETS if part.lower() == "paper" else [part.lower()]:
                name, _, own_split = label.partition(":")
                found.append((label, (name, named.resolve_split(name, own_split or split))))
    if not found:
        raise FarlError(
            f"{option('questions')} names nothing. Give a file, or some of: {', '.join(SPLITS)}."
        )
    if len({label if label == CUSTOM else source for label, source in found}) < len(found):
        raise FarlError(
            f"{option('questions', text)} names a split twice, or two files. Remove one."
        )
    return dict(found)
