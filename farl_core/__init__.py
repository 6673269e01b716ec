"""The method as plain logic. Nothing here imports torch, lm-eval or TRL."""

from farl_core.errors import FarlError
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.questions import Question
from farl_core.reading import extract_answer, is_right

__all__ = ["FarlError", "Question", "ThoughtFormat", "ThoughtKind", "extract_answer", "is_right"]
