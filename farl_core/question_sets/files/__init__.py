"""Users' own questions, from a file, a hub dataset, a task or memory.

`sources`, `tables` and `tasks` turn any of these into rows, and `columns` finds each column's role.
`rows` reads one row, `answers` settles what the answers mean, and `reader` joins these steps.
"""

from farl_core.question_sets.files.sources import TASK_PREFIX, is_question_file

__all__ = ["TASK_PREFIX", "is_question_file"]
