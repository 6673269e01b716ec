"""Users' own questions, from a file or a hub dataset. What could be read two ways is refused."""

from farl_core.question_sets.files.options import ANSWER_FORMATS, parse_columns
from farl_core.question_sets.files.reader import read_question_file
from farl_core.question_sets.files.sources import is_question_file

__all__ = ["ANSWER_FORMATS", "is_question_file", "parse_columns", "read_question_file"]
