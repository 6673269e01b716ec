"""From a model's text to its answer, for metrics and rewards, and for both kinds of question.

Rules decide only a text that is clear, and give None for the rest, which a model can then read.
`_statements` looks for a plain statement that nothing contests, in the wording of `_phrases`.
`_answers` says which answer a statement names, and `_equivalence` whether it is the key.
"""

from farl_core.reading._answers import LONGEST_ANSWER, in_known_spelling
from farl_core.reading._equivalence import misleading_answers, same_answer
from farl_core.reading._markup import last_boxed
from farl_core.reading._reader import (
    answer_in,
    answer_of_response,
    conclusion_in,
    extract_answer,
    is_right,
)

__all__ = [
    "LONGEST_ANSWER",
    "answer_in",
    "answer_of_response",
    "conclusion_in",
    "extract_answer",
    "in_known_spelling",
    "is_right",
    "last_boxed",
    "misleading_answers",
    "same_answer",
]
