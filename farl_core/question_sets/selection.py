"""From the sets that a user names to their questions."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from farl_core.errors import FarlError, option
from farl_core.options import declared
from farl_core.question_sets.files import ANSWER_FORMATS, is_question_file, parse_columns
from farl_core.question_sets.named import (
    CUSTOM,
    PAPER_SETS,
    SPLITS,
    in_fixed_order,
    is_gated,
    resolve_split,
    sample_in_source_order,
)
from farl_core.questions import Question

_PANEL = "Questions"


@dataclass(frozen=True, kw_only=True)
class QuestionOptions:
    # Whatever measures takes the fixed shuffled order. Only a listing keeps a file's own.
    keeps_file_order: ClassVar[bool] = False

    questions: str = declared(
        _PANEL, "Sets (NAME or NAME:SPLIT), a file or task:NAME, with commas between."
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


class _SourceAndSplit(NamedTuple):
    source: str | Iterable[Any]
    split: str | None


def select_sets(
    options: QuestionOptions, data: Iterable[Any] | None = None
) -> dict[str, QuestionSet]:
    """The sets by label: a set's name, with `:split` where the user named one."""
    named = _parse(options.questions, options.split) if data is None else {}
    if data is not None:
        named[CUSTOM] = _SourceAndSplit(data, options.split)
    columns = options.columns
    columns = parse_columns(columns) if isinstance(columns, str) else columns
    sets = {}
    for label, (source, split) in named.items():
        # They describe the file. Where there is none, the named set refuses them.
        applies = label == CUSTOM or CUSTOM not in named
        reading = (columns, options.answer_format) if applies else (None, None)
        questions = sample_in_source_order(source, split, options.limit, *reading)
        if label != CUSTOM or not options.keeps_file_order:
            questions = in_fixed_order(questions)
        name = label.partition(":")[0]
        sets[label] = QuestionSet(
            name,
            resolve_split(source, split),
            questions,
            isinstance(source, str) and is_gated(source),
        )
    return sets


def _parse(text: str, split: str | None) -> dict[str, _SourceAndSplit]:
    """Each part is a set, `set:split`, `paper` for its eleven sets, a file, a hub id or a task."""
    parts = [text] if Path(text).is_file() else list(filter(None, map(str.strip, text.split(","))))
    if not parts:
        raise FarlError(
            f"{option('questions')} names nothing. Give a file, or some of: {', '.join(SPLITS)}."
        )
    named = []
    for part in parts:
        if is_question_file(part):
            named.append((CUSTOM, _SourceAndSplit(part, split)))
            continue
        for label in PAPER_SETS if part.lower() == "paper" else [part.lower()]:
            name, _, own_split = label.partition(":")
            named.append((label, _SourceAndSplit(name, resolve_split(name, own_split or split))))
    if len(set(dict(named).values())) < len(named):
        raise FarlError(
            f"{option('questions', text)} names a split twice, or two files. Remove one."
        )
    return dict(named)
