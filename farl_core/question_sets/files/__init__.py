"""Users' own questions, from a file, a hub dataset or a task. What reads two ways is refused.

`sources`, `tables` and `tasks` turn any format into records, and `columns` finds each one's role.
`drafts` reads one record, `answers` settles what its answer means, and `reader` joins these steps.
"""

from farl_core.question_sets.files.answers import ANSWER_FORMATS
from farl_core.question_sets.files.columns import parse_columns
from farl_core.question_sets.files.reader import read_question_file
from farl_core.question_sets.files.sources import is_question_file
from farl_core.question_sets.files.tasks import TASK_PREFIX

__all__ = [
    "ANSWER_FORMATS",
    "TASK_PREFIX",
    "is_question_file",
    "parse_columns",
    "read_question_file",
]
