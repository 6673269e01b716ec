"""From `--questions` to the questions themselves."""

from typing import NamedTuple

from farl_core.errors import FarlError
from farl_core.question_sets import PAPER_SETS, SPLITS, load_questions, resolve_split
from farl_core.questions import Question
from farl_core.training_record import TrainingRecord
from farl_study.options import StudyOptions


class Selected(NamedTuple):
    name: str
    split: str
    questions: list[Question]


def select_sets(options: StudyOptions) -> dict[str, Selected]:
    """The sets by label. An entry is a set's name, `name:split`, or `paper` for its eleven."""
    entries = [entry.strip().lower() for entry in options.questions.split(",") if entry.strip()]
    labels = [label for entry in entries for label in (PAPER_SETS if entry == "paper" else [entry])]
    if not labels:
        raise FarlError(f"--questions names no set. Choose from: {', '.join(SPLITS)}.")
    splits = {}
    for label in labels:
        name, _, split = label.partition(":")
        splits[label] = name, resolve_split(name, split or options.split)
    if len(set(splits.values())) < len(splits):
        raise FarlError(f"--questions {options.questions} names one split twice. Remove one.")
    return {
        label: Selected(name, split, load_questions(name, split, options.limit))
        for label, (name, split) in splits.items()
    }


def held_out_sets(
    selected: dict[str, Selected], training: TrainingRecord, limit: int | None
) -> dict[str, Selected]:
    """For each set that the model was trained on, another split of it that has unseen questions."""
    taken = {(each.name, each.split) for each in selected.values()}
    extra = {}
    for name in dict.fromkeys(each.name for each in selected.values()):
        questions = [q for each in selected.values() if each.name == name for q in each.questions]
        split = "validation"
        wanted = split in SPLITS.get(name, ()) and (name, split) not in taken
        if wanted and any(map(training.covers, questions)):
            extra[f"{name}:{split}"] = Selected(name, split, load_questions(name, split, limit))
    return extra
