"""The method as plain logic. Nothing here imports torch, lm-eval or TRL."""

from farl_core.errors import FarlError
from farl_core.questions import Question
from farl_core.reading import extract_answer, is_right
from farl_core.thoughts import ThoughtFormat, ThoughtKind

__all__ = ["FarlError", "Question", "ThoughtFormat", "ThoughtKind", "extract_answer", "is_right"]
