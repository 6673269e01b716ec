"""Which of a set's questions are analysed, so that trained-on and held-out ones never mix."""

from typing import NamedTuple

from farl_core.traces.question_log import read_questions
from farl_study.results.groups import Part, part_of
from farl_study.results.run_folder import RunFolder


class Analysed(NamedTuple):
    """`name` is the set's label, with the kind of its questions if the model was trained."""

    name: str
    trained_on: bool


def analysed_part(run: RunFolder, label: str) -> Analysed:
    """A set is nearly always of one kind. If it holds both, the larger is analysed."""
    trained_on = False
    if run.training:
        covered = list(map(run.training.covers, read_questions(run.questions_file(label))))
        trained_on = 2 * sum(covered) > len(covered)
    part = part_of(run, trained_on)
    return Analysed(label if part is Part.ALL else f"{label} ({part})", trained_on)
