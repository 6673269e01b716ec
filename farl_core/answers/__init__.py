"""The one answer reader: which choice a model's text commits to.

A passage is stripped of markup (`_markup`), searched for the places where it names a choice
(`_mentions`), each of which gets a stance from the words around it (`_stances`); the last
commitment that stands is the answer (`_reader`). The wording that they look for is in `_phrases`.
Every step is linear in the text.
"""

from farl_core.answers._reader import extract_answer, read_answer

__all__ = ["extract_answer", "read_answer"]
