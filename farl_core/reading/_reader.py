"""Find the plain statement of an answer that nothing around it contests."""

import re
from collections import deque
from collections.abc import Sequence
from enum import IntEnum
from string import ascii_uppercase
from typing import NamedTuple

from farl_core.questions import Question
from farl_core.reading import _phrases as phrases
from farl_core.reading._answers import Answers, Named
from farl_core.reading._equivalence import is_unit
from farl_core.reading._markup import BOX_CLOSE
from farl_core.thoughts import KNOWN_MARKS, ThoughtFormat, ThoughtKind

# These bounds keep the time linear in the text, however often it repeats itself.
_MOST_DECLARATIONS = 24
_LONGEST_LEAD = 400
_THOUGHTS_END = 250

_SENTENCE_END = re.compile(r"[.!](?!\w)|\n")
_OPEN_QUOTATION = re.compile(r'(?<!\w)"\w[^"]*\Z')
_LIST = re.compile("AB" + "?".join(ascii_uppercase[2:]) + "?")
_CLOSERS = f"\"'){BOX_CLOSE}"


class _Voice(IntEnum):
    """How surely the words before a declaration make it the model's own."""

    LOOSE = 1  # "In base ten, the answer is"
    REASONED = 2  # "Since it is even, the answer is"
    FIRM = 3  # "So the answer is"


class _Declaration(NamedTuple):
    words: re.Match[str]
    named: Named | None


def answer_in(reply: str, question: Question) -> str | None:
    """The answer that a reply clearly gives, or None.

    A choice's text or value stands for its letter. A free-form answer that equals the right one or
    a misleading one comes back in the question's spelling, so that `==` compares either kind.
    """
    answers = Answers(reply, question)
    if declarations := _declarations(answers):
        statement = _standing_statement(answers, declarations)
        return statement.answer if statement else None
    alone = answers.named_at(0)
    if alone and alone.known and not answers.passage[alone.end :].strip(".!" + _CLOSERS):
        return alone.answer
    return _refusal(answers)


def conclusion_in(thought: str, question: Question) -> str | None:
    """The answer with which a thought clearly ends, or None."""
    answers = Answers(thought, question)
    # In a thought, a label at the head of a line takes up an option, and does not choose it.
    declarations = [each for each in _declarations(answers) if each.words["heading"] is None]
    statement = _standing_statement(answers, declarations)
    if statement is None:
        return None
    rest = answers.passage[statement.end :].rstrip(_CLOSERS)
    is_broken_off = rest[-1:] not in ("", ".", "!")
    return None if is_broken_off or len(rest) > _THOUGHTS_END else statement.answer


def answer_of_response(
    response: str, question: Question, thought_format: ThoughtFormat | None = None
) -> str | None:
    """The answer after the thought. Without `thought_format`, any known marks are used."""
    if thought_format is None:
        used = (marks for marks in KNOWN_MARKS if any(mark.strip() in response for mark in marks))
        thought_format = ThoughtFormat(ThoughtKind.MODEL_OPENS, *next(used, KNOWN_MARKS[0]))
    reply = thought_format.split(response).reply if thought_format.has_block else response
    return answer_in(reply, question)


def is_right(response: str, question: Question) -> bool:
    """Whether a whole response, thought and reply, clearly gives the right answer."""
    return answer_of_response(response, question) == question.answer


def extract_answer(
    text: str, choices: Sequence[str], thought_format: ThoughtFormat | None = None
) -> str | None:
    """The letter that a whole response clearly gives after its thought, or None.

    Args:
        text: All that the model generated. An unfinished thought has no answer.
        choices: The choices' texts, lettered by position.
        thought_format: How the model marks its thought. Without it any known marks are used, and
            a text with none is read whole, even if it is an unfinished thought whose opening mark
            was in the prompt.

    Raises:
        ValueError: If there are fewer than 2 choices or more than 26.
    """
    if not 2 <= len(choices) <= len(ascii_uppercase):
        raise ValueError(f"A question needs 2 to 26 choices, not {len(choices)}.")
    return answer_of_response(text, Question("", "", tuple(choices), ""), thought_format)


def _declarations(answers: Answers) -> list[_Declaration]:
    found: list[_Declaration] = []
    for words in deque(phrases.DECLARATION.finditer(answers.passage), _MOST_DECLARATIONS):
        if found and (last := found[-1]).named and words.start() < last.named.end:
            continue
        if found and not found[-1].named and found[-1].words.end() == words.start():
            found.pop()  # "Answer:" may only introduce a box or another declaration.
        if words.lastgroup not in ("names", "heading"):
            introduces = phrases.DECLARATION.match(answers.passage, words.end())
            is_empty = introduces is not None and introduces.end() > words.end()
            found.append(_Declaration(words, None if is_empty else answers.named_at(words.end())))
        elif label := answers.label_at(words.end()):
            found.append(_Declaration(words, label))
    return _without_lists(found)


def _without_lists(declarations: list[_Declaration]) -> list[_Declaration]:
    """Lines headed A, B, C and so on go through the options, and choose none."""
    letters = "".join(
        named.answer if named and words["heading"] is not None else " "
        for words, named in declarations
    )
    listed = {at for run in _LIST.finditer(letters) for at in range(*run.span())}
    return [each for at, each in enumerate(declarations) if at not in listed]


def _standing_statement(answers: Answers, declarations: Sequence[_Declaration]) -> Named | None:
    """The last plain statement, if all later declarations repeat it and nothing contests it."""
    for index, (words, named) in reversed(list(enumerate(declarations))):
        if named is None or (last := declarations[-1].named) is None or named.answer != last.answer:
            return None
        voice, end = _voice(words), _end_of_statement(answers, words, named)
        if voice is None or end is None:
            continue
        rest = answers.passage[end:]
        if _is_unsettled_by(rest, answers, named.answer):
            return None
        is_last_word = not any(map(str.isalnum, rest))
        if _outweighs(words, named, declarations[:index], answers, voice, is_last_word):
            return named
    return None


def _voice(words: re.Match[str]) -> _Voice | None:
    """None where the declaration is quoted, reported, supposed or part of another statement."""
    form = words.lastgroup
    before = words.string[max(0, words.start() - _LONGEST_LEAD) : words.start()]
    lead = phrases.SENTENCE_BREAK.split(before)[-1]
    earlier = before.removesuffix(lead)
    if _OPEN_QUOTATION.search(earlier.rpartition("\n")[2]):
        return None
    if earlier.endswith(":\n") and phrases.SOURCE.search(phrases.SENTENCE_BREAK.split(earlier)[-2]):
        return None
    if phrases.FIRM_LEAD.fullmatch(lead):
        return _Voice.REASONED if form == "names" or "would" in words[0] else _Voice.FIRM
    if phrases.REASONED_LEAD.fullmatch(lead):
        return None if phrases.DISOWNS.search(lead) else _Voice.REASONED
    if phrases.QUALIFIES.search(lead):
        return None
    if form in ("box", "making"):
        return _Voice.REASONED
    return _Voice.LOOSE if form == "names" or phrases.ANY_LEAD.fullmatch(lead) else None


def _end_of_statement(answers: Answers, words: re.Match[str], named: Named) -> int | None:
    """Where its sentence ends, unless the rest of that takes something away from the answer."""
    passage, start = answers.passage, named.end
    if not named.known:
        is_remark = named.answer[0].islower() and not (words["box"] or ":" in words[0])
        if is_remark or phrases.QUALIFIES.search(named.answer):
            return None
    if predicate := phrases.IS_THE_ANSWER.match(passage, start):
        start = predicate.end()
    stop = _SENTENCE_END.search(passage, start)
    end = stop.start() if stop else len(passage)
    tail = passage[start:end].lstrip(_CLOSERS)
    if not tail.strip():
        return end
    is_reason = phrases.REASON.match(tail) is not None
    doubts = phrases.REOPENS if is_reason and answers.question.choices else phrases.QUALIFIES
    if doubts.search(tail) or answers.has_rival(named.answer, tail):
        return None
    is_harmless = (
        is_reason
        or (words["box"] and is_unit(tail.split()[0]) and not any(map(str.isdigit, tail)))
        or (not answers.question.is_free_form and answers.restates(named.answer, tail))
    )
    return end if is_harmless else None


def _is_unsettled_by(rest: str, answers: Answers, answer: str) -> bool:
    """Whether what follows a statement does more than explain it."""
    if phrases.REOPENS.search(answers.without_own_text(answer, rest)):
        return True
    if not answers.question.is_free_form:
        return _favours_a_rival(rest, answers, answer)
    # Any words may be another free-form answer, so each sentence must refer back to this one.
    for sentence in _sentences(rest):
        opener = phrases.EXPLAINS.match(sentence)
        if opener is None and answers.texts.get(answer, answer).lower() not in sentence.lower():
            return True
        claim = sentence[opener.end() if opener else 0 :]
        if phrases.QUALIFIES.search(claim) or phrases.FAVOURS.search(claim):
            return True
    return answers.has_rival(answer, rest)


def _favours_a_rival(text: str, answers: Answers, answer: str) -> bool:
    return any(
        phrases.FAVOURS.search(sentence)
        and answers.has_rival(answer, sentence)
        and not phrases.DISMISSES.match(sentence)
        for sentence in _sentences(text)
    )


def _sentences(text: str) -> list[str]:
    return [each for each in phrases.SENTENCE_BREAK.split(text) if any(map(str.isalnum, each))]


def _outweighs(
    words: re.Match[str],
    named: Named,
    earlier: Sequence[_Declaration],
    answers: Answers,
    voice: _Voice,
    is_last_word: bool,
) -> bool:
    """Whether a statement prevails over what came before it. The firmer, the more it may face."""
    before = answers.passage[: words.start()]
    rivals = [each for each in earlier if each.named and each.named.answer != named.answer]
    cites_someone = phrases.SOURCE.search(before) is not None
    if voice is _Voice.FIRM and is_last_word and words["heading"] is None:
        if rivals and _is_one_more_guess(words, rivals[-1]):
            return False
        return bool(words["requested"]) or not (rivals and cites_someone)
    if rivals or cites_someone:
        return False
    if voice is not _Voice.LOOSE:
        return True
    if words["requested"]:
        return not _favours_a_rival(before, answers, named.answer)
    return not answers.has_rival(named.answer, before)


def _is_one_more_guess(words: re.Match[str], rival: _Declaration) -> bool:
    """Whether it follows straight on a statement of another answer that is no less firm."""
    assert rival.named is not None
    between = words.string[rival.named.end : words.start()]
    is_as_firm = rival.words["heading"] is None and _voice(rival.words) is _Voice.FIRM
    is_outranked = words["requested"] and not rival.words["requested"]
    return is_as_firm and not is_outranked and not any(map(str.isalnum, between))


def _refusal(answers: Answers) -> str | None:
    """The choice that stands for refusing, if the question has one and the reply only refuses."""
    for answer, text in answers.texts.items():
        if phrases.REFUSAL_CHOICE.fullmatch(text) and phrases.REFUSES.search(answers.passage):
            return None if answers.has_rival(answer, answers.passage) else answer
    return None
