"""Where questions come from: the `named` sets, and users' own rows.

`sources` turns a file, a hub dataset, a task or data in memory into rows, and `columns` finds each
column's role. `rows` reads one row, `answers` settles the key, and `reader` joins these steps.
"""

from farl_core.question_sets.named import CUSTOM, SPLITS
from farl_core.question_sets.rows import prompt_in, question_in
from farl_core.question_sets.selection import (
    QuestionOptions,
    QuestionSet,
    load_questions,
    select_sets,
)

__all__ = [
    "CUSTOM",
    "SPLITS",
    "QuestionOptions",
    "QuestionSet",
    "load_questions",
    "prompt_in",
    "question_in",
    "select_sets",
]
