"""From `--questions` to the questions themselves."""

from pathlib import Path
from typing import NamedTuple

from farl_core.errors import FarlError
from farl_core.question_files import is_question_file
from farl_core.question_sets import (
    CUSTOM,
    PAPER_SETS,
    SPLITS,
    load_questions,
    resolve_split,
)
from farl_core.questions import Question
from farl_core.training_record import TrainingRecord
from farl_study.options import StudyOptions


class Selected(NamedTuple):
    name: str
    split: str
    questions: list[Question]


def select_sets(options: StudyOptions) -> dict[str, Selected]:
    """The sets by label. An entry is a set's name, `name:split`, `paper`, a file or a hub id."""
    whole = options.questions
    entries = (
        [whole] if Path(whole).is_file() else list(filter(None, map(str.strip, whole.split(","))))
    )
    if not entries:
        raise FarlError(f"--questions names nothing. Give a file, or some of: {', '.join(SPLITS)}.")
    wanted = []
    for entry in entries:
        if is_question_file(entry):
            wanted.append((CUSTOM, entry, options.split))
            continue
        for label in PAPER_SETS if entry.lower() == "paper" else [entry.lower()]:
            name, _, split = label.partition(":")
            wanted.append((label, name, resolve_split(name, split or options.split)))
    labels, parts = {each[0] for each in wanted}, {each[1:] for each in wanted}
    if min(len(labels), len(parts)) < len(wanted):
        raise FarlError(f"--questions {whole} names a split twice, or two files. Remove one.")
    return {
        label: Selected(
            label.partition(":")[0],
            resolve_split(source, split),
            load_questions(source, split, options.limit, options.columns, options.answer_format),
        )
        for label, source, split in wanted
    }


def held_out_sets(
    selected: dict[str, Selected], training: TrainingRecord, limit: int | None
) -> dict[str, Selected]:
    """The validation split of each set that the model was trained on, for held-out figures."""
    split = "validation"
    trained = {each.name for each in selected.values() if any(map(training.covers, each.questions))}
    present = {each.name for each in selected.values() if each.split == split}
    return {
        f"{name}:{split}": Selected(name, split, load_questions(name, split, limit))
        for name in sorted(trained - present)
        if split in SPLITS.get(name, ())
    }
