"""Users' own questions, from a file or a hub dataset. What could be read two ways is refused.

`sources` and `tables` turn any format into records, and `columns` finds the role of each column.
`drafts` reads one record, `answers` settles what its answer means, and `reader` joins these steps.
"""

from farl_core.question_sets.files.answers import ANSWER_FORMATS
from farl_core.question_sets.files.columns import parse_columns
from farl_core.question_sets.files.reader import read_question_file
from farl_core.question_sets.files.sources import is_question_file

__all__ = ["ANSWER_FORMATS", "is_question_file", "parse_columns", "read_question_file"]
