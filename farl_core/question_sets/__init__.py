"""Where questions come from: the named sets, the hub and users' own files."""

from farl_core.question_sets.named import CUSTOM, MMLU_GROUPS, PAPER_SETS, SPLITS, load_questions
from farl_core.question_sets.selection import QuestionOptions, QuestionSet, select_sets

__all__ = [
    "CUSTOM",
    "MMLU_GROUPS",
    "PAPER_SETS",
    "SPLITS",
    "QuestionOptions",
    "QuestionSet",
    "load_questions",
    "select_sets",
]
