"""From `--questions` to the questions themselves."""

from typing import NamedTuple

from farl_core.question_sets import (
    SPLITS,
    load_questions,
    parse_selection,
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
    """The sets by label."""
    return {
        label: Selected(
            label.partition(":")[0],
            resolve_split(source, split),
            load_questions(source, split, options.limit, options.columns, options.answer_format),
        )
        for label, source, split in parse_selection(options.questions, options.split)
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
