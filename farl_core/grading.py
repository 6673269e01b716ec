"""The answer that a text gives to a question of either kind, for metrics and rewards alike."""

from farl_core.answers import read_answer
from farl_core.equivalence import same_answer
from farl_core.free_form import read_free_answer
from farl_core.questions import Question


def answer_in(passage: str, question: Question) -> str | None:
    """What a reply, or a thought, commits to.

    A free-form answer comes back in the question's own spelling if it equals the right answer or a
    misleading one, so that callers compare answers of both kinds with `==`.
    """
    if not question.is_free_form:
        return read_answer(passage, question.choices)
    return read_free_answer(passage, (question.answer, *question.misleading))


def in_known_spelling(given: str, question: Question) -> str:
    known = (question.answer, *question.misleading)
    return next((each for each in known if same_answer(each, given)), given)
