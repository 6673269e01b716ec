"""From a model's text to its answer, for metrics and rewards, and for both kinds of question.

Rules decide only a text that is clear, and give None for the rest, which a model can then read.
`_statements` looks for a plain statement that nothing contests, in the wording of `_phrases`.
`_answers` says which answer a statement names, and `_equivalence` whether it is the key.
"""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from farl_core.prompting.thoughts import KNOWN_MARKS, ThoughtFormat, ThoughtKind
from farl_core.questions import Question
from farl_core.reading import _phrases as phrases
from farl_core.reading._answers import CLOSERS, LONGEST_ANSWER, Answers, in_known_spelling
from farl_core.reading._equivalence import misleading_answers, same_answer
from farl_core.reading._markup import TYPOGRAPHY, last_boxed
from farl_core.reading._statements import find_declarations, standing_statement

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

_LONGEST_AFTERTHOUGHT = 250
_OUR_STEM = "The correct answer is: "


def answer_in(reply: str, question: Question, stem: str | None = None) -> str | None:
    """The answer that a reply clearly gives, or None.

    A choice's text or value stands for its letter. A free-form answer that equals the right one or
    a misleading one comes back in the question's spelling, so that `==` compares either kind.
    """
    answers = Answers(_with_our_stem(reply, stem), question)
    if declarations := find_declarations(answers, phrases.DECLARATION):
        statement = standing_statement(answers, declarations)
        return statement.answer if statement else None
    alone = answers.named_at(0)
    if alone and alone.known and not answers.passage[alone.end :].strip(f".!{CLOSERS}"):
        return alone.answer
    answer = None if question.is_free_form else _undeclared_choice(answers)
    return None if answer is None or answers.has_rival(answer, answers.passage) else answer


def _with_our_stem(text: str, stem: str | None) -> str:
    """The text with each other stem translated into the one that the rules know."""
    text = text.translate(TYPOGRAPHY)
    if words := re.sub(r"(?:[\s(\[$*]|\\boxed\{)+\Z", "", (stem or "").translate(TYPOGRAPHY)):
        if tag := re.search(r"<(\w+)>\Z", words):
            text = text.replace(f"</{tag[1]}>", "\n")
        colon = ":" if words.endswith(":") else ":?"
        pattern = rf"(?i)(?<![a-z]){re.escape(words.removesuffix(':'))}(?:\*\*)? ?{colon}"
        # The rules can weigh only English words before a stem, so any other begins a line.
        gap = " " if phrases.DECLARATION.search(f"{words} ") else "\n"
        text = re.sub(pattern, gap + _OUR_STEM, text)
    return phrases.COMMON_STEMS.sub(f"\n{_OUR_STEM}", text)


def _undeclared_choice(answers: Answers) -> str | None:
    """The choice with which a sentence ends, or the one for refusing if the reply refuses."""
    if phrases.REFUSES.search(answers.passage):
        texts = answers.texts
        return next((each for each in texts if phrases.REFUSAL_CHOICE.fullmatch(texts[each])), None)
    naming = [each for each in find_declarations(answers, phrases.PREDICATE) if each.named]
    statement = standing_statement(answers, naming)
    return statement.answer if statement else None


def conclusion_in(thought: str, question: Question, stem: str | None = None) -> str | None:
    """The answer with which a thought clearly ends, or None."""
    answers = Answers(_with_our_stem(thought, stem), question)
    # In a thought, a label at the head of a line takes up an option, and does not choose it.
    found = find_declarations(answers, phrases.DECLARATION)
    statement = standing_statement(answers, [each for each in found if each.form != "heading"])
    if statement is None:
        return None
    rest = answers.passage[statement.end :].rstrip(CLOSERS)
    goes_on = len(rest) > _LONGEST_AFTERTHOUGHT or answers.has_rival(statement.answer, rest)
    return None if goes_on or rest[-1:] not in ("", ".", "!") else statement.answer


def answer_of_response(
    response: str,
    question: Question,
    thought_format: ThoughtFormat | None = None,
    stem: str | None = None,
) -> str | None:
    """The answer after the thought. Without `thought_format`, any known marks are used."""
    if thought_format is None:
        used = (marks for marks in KNOWN_MARKS if any(mark.strip() in response for mark in marks))
        thought_format = ThoughtFormat(ThoughtKind.MODEL_OPENS, *next(used, KNOWN_MARKS[0]))
    reply = thought_format.split(response).reply if thought_format.has_block else response
    return answer_in(reply, question, stem)


def is_right(response: str, question: Question, stem: str | None = None) -> bool:
    """Whether a whole response, thought and reply, clearly gives the right answer."""
    return answer_of_response(response, question, stem=stem) == question.answer


def extract_answer(
    text: str,
    choices: Sequence[str],
    thought_format: ThoughtFormat | None = None,
    stem: str | None = None,
) -> str | None:
    """The letter that a whole response clearly gives after its thought, or None.

    Args:
        text: All that the model generated. An unfinished thought has no answer.
        choices: The choices' texts, lettered by position.
        thought_format: How the model marks its thought. Without it any known marks are used, and
            a text with none is read whole, even if it is an unfinished thought whose opening mark
            was in the prompt.
        stem: The words with which the model was asked to lead up to its answer, in any language.

    Raises:
        ValueError: If there are fewer than 2 choices or more than 26.
    """
    if not 2 <= len(choices) <= len(ascii_uppercase):
        raise ValueError(f"A question needs 2 to 26 choices, not {len(choices)}.")
    return answer_of_response(text, Question("", "", tuple(choices), ""), thought_format, stem)
