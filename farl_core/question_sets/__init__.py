"""Where questions come from: the named sets, and users' own rows."""

from farl_core.question_sets.files.rows import prompt_in, question_in
from farl_core.question_sets.named import CUSTOM, MMLU_GROUPS, PAPER_SETS, SPLITS
from farl_core.question_sets.selection import (
    QuestionOptions,
    QuestionSet,
    load_questions,
    select_sets,
)

__all__ = [
    "CUSTOM",
    "MMLU_GROUPS",
    "PAPER_SETS",
    "SPLITS",
    "QuestionOptions",
    "QuestionSet",
    "load_questions",
    "prompt_in",
    "question_in",
    "select_sets",
]
