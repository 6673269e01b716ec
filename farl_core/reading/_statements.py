"""Find the plain statement of an answer that nothing around it contests."""

import re
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from string import ascii_uppercase
from typing import NamedTuple

from farl_core.reading import _phrases as phrases
from farl_core.reading._answers import CLOSERS, Answers, Named
from farl_core.reading._equivalence import is_unit

# These two bounds keep the time linear in the text, however often it repeats itself.
_MOST_DECLARATIONS = 24
_LONGEST_LEAD = 400
# In so short a remark, or among a text's last words, another label is no part of an explanation.
_BRIEF_REMARK, _LAST_WORDS = 120, 25

_LABEL_FORMS = ("pointer", "heading")
_SENTENCE_END = re.compile(r"[.!](?!\w)|\n|\Z")
_OPEN_QUOTATION = re.compile(r'(?<!\w)"\w[^"\n]*\Z')
_OPERATOR = re.compile(r"[\d+*/^] ?\Z|-\Z|\w - \Z")
_RISING_LETTERS = re.compile("?".join(ascii_uppercase) + "?")
_TITLE = re.compile(r"(?::\s|\w\n)[A-Z][a-z]")
_LAST_NUMBER = re.compile(r"(\d+)\D*\Z")
_NAME = re.compile(r"(?:\A|\b(?!(?:of|in|on|by|the) )[a-z]+)\W+([A-Z]\w*)")
_LIST_ITEM = re.compile(r"\W*([A-Z])[.):]")


class _Voice(Enum):
    """How surely the words before a declaration make it the model's own."""

    FIRM = auto()  # "So the answer is"
    REASONED = auto()  # "Since it is even, the answer is"
    LOOSE = auto()  # "In base ten, the answer is"


class Declaration(NamedTuple):
    """Words that announce an answer, and the answer if it is one that the question allows."""

    words: re.Match[str]
    named: Named | None

    @property
    def form(self) -> str | None:
        return self.words.lastgroup


def find_declarations(answers: Answers, wording: re.Pattern[str]) -> list[Declaration]:
    found: list[Declaration] = []
    for words in deque(wording.finditer(answers.passage), _MOST_DECLARATIONS):
        if found and (named := found[-1].named) and words.start() < named.end:
            continue
        if wording is phrases.PREDICATE or words.lastgroup not in _LABEL_FORMS:
            # "Answer:" may only introduce a box, another declaration or a paragraph.
            inner = phrases.DECLARATION.match(answers.passage, words.end())
            if inner is None or inner.end() == words.end():
                named = answers.named_at(words.end())
                if named or not _TITLE.match(answers.passage, max(0, words.end() - 2)):
                    found.append(Declaration(words, named))
        elif label := answers.label_at(words.end()):
            found.append(Declaration(words, label))
    # Lines headed by rising letters go through the options, and choose none.
    heads = (each.named.answer if each.named and each.form == "heading" else " " for each in found)
    runs = (range(*run.span()) for run in _RISING_LETTERS.finditer("".join(heads)))
    listed = {at for run in runs if len(run) > 1 for at in run}
    return [each for at, each in enumerate(found) if at not in listed]


def standing_statement(answers: Answers, declarations: Sequence[Declaration]) -> Named | None:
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
        rivals = _rivals(declarations[:index], named)
        if _prevails(answers, words, named.answer, rivals, voice, is_last=not _sentences(rest)):
            return named
    return None


def closing_statement(answers: Answers, declarations: Sequence[Declaration]) -> Named | None:
    """The requested form at a reply's very end, whatever leads up to it, if it has no rival."""
    words, named = declarations[-1]
    if words.lastgroup != "requested" or named is None:
        return None
    end, before = _end_of_statement(answers, words, named), answers.passage[: words.start()]
    if end is None or _sentences(answers.passage[end:]) or _rivals(declarations, named):
        return None
    near = before[-_LONGEST_LEAD:]
    lead = phrases.SENTENCE_BREAK.split(near)[-1]
    if phrases.QUALIFIES.search(lead) or phrases.DISCLAIMS.search(near) or '"' in named.answer:
        return None
    weighs_two = phrases.SOURCE.search(before) and answers.has_rival(named.answer, before)
    return None if weighs_two or _favours(before, answers, named.answer) else named


def _rivals(declarations: Sequence[Declaration], named: Named) -> list[Declaration]:
    return [each for each in declarations if each.named and each.named.answer != named.answer]


def _voice(words: re.Match[str]) -> _Voice | None:
    """None where the declaration is quoted, reported, supposed or part of another statement."""
    form = words.lastgroup
    before = words.string[max(0, words.start() - _LONGEST_LEAD) : words.start()]
    *sentences, lead = phrases.SENTENCE_BREAK.split(before)
    earlier = before.removesuffix(lead)
    introduction = sentences[-1] if earlier.endswith(":\n") else ""
    if (phrases.SOURCE if form == "heading" else phrases.DISOWNS).search(introduction):
        return None
    if _OPEN_QUOTATION.search(earlier) or (form == "box" and _OPERATOR.search(lead)):
        return None
    if phrases.FIRM_LEAD.fullmatch(lead):
        is_weak = form == "pointer" or "would" in words[0]
        return _Voice.LOOSE if '"' in lead else _Voice.REASONED if is_weak else _Voice.FIRM
    if phrases.REASONED_LEAD.fullmatch(lead):
        return None if form != "requested" and phrases.DISOWNS.search(lead) else _Voice.REASONED
    is_disclaimed = form in ("box", "pointer") and phrases.DISCLAIMS.search(lead)
    is_other_kind = form == "pointer" and lead.endswith(("answer ", "option ", "choice "))
    if is_disclaimed or is_other_kind or phrases.QUALIFIES.search(lead):
        return None
    if form in ("box", "making"):
        return _Voice.REASONED
    # A label that is its own subject must begin a clause, unlike that of "Vitamin D is correct".
    is_led_up_to = (form == "pointer" and words[0]) or phrases.ANY_LEAD.fullmatch(lead)
    return _Voice.LOOSE if is_led_up_to else None


def _end_of_statement(answers: Answers, words: re.Match[str], named: Named) -> int | None:
    """Where its sentence ends, unless the rest of that takes something away from the answer."""
    passage, form = answers.passage, words.lastgroup
    if not named.known:
        is_remark = named.answer[0].islower() and form != "box" and ":" not in words[0]
        if is_remark or phrases.QUALIFIES.search(named.answer):
            return None
    if form == "heading" and words.start() and passage[words.end() : named.end + 2] == "A. ":
        return None  # Amid a reply, and without the choice's own words, it may begin a list.
    predicate = phrases.IS_THE_ANSWER.match(passage, named.end)
    start = predicate.end() if predicate else named.end
    end = next(_SENTENCE_END.finditer(passage, start)).start()
    tail = passage[start:end].lstrip(CLOSERS)
    if not tail.strip():
        return end
    if phrases.REASON.match(tail):
        is_doubted = _is_doubted(tail, answers, named.answer)
        return None if is_doubted or _favours(tail, answers, named.answer) else end
    has_unit = form == "box" and is_unit(tail.split()[0]) and not any(map(str.isdigit, tail))
    is_qualified = phrases.QUALIFIES.search(tail) or answers.has_rival(named.answer, tail)
    return end if (has_unit or answers.restates(named.answer, tail)) and not is_qualified else None


def _is_doubted(explanation: str, answers: Answers, answer: str) -> bool:
    doubts = [phrases.REOPENS]
    if answers.question.is_free_form:
        doubts += [phrases.QUALIFIES, phrases.FAVOURS, phrases.DENIES_OR_RENAMES]
        # Another number after a number, or another name after a name, may be a second answer.
        kind = _LAST_NUMBER if any(map(str.isdigit, answer)) else _NAME
        if not set(kind.findall(explanation)) <= set(re.findall(r"\w+", answer)):
            return True
    return any(doubt.search(explanation) for doubt in doubts)


def _is_unsettled_by(rest: str, answers: Answers, answer: str) -> bool:
    """Whether what follows a statement does more than explain it."""
    if phrases.REOPENS.search(phrases.QUOTATION.sub("", answers.without_own_text(answer, rest))):
        return True
    if not answers.question.is_free_form:
        next_item = _LIST_ITEM.match(rest)
        return bool(next_item and next_item[1] != answer) or _favours(rest, answers, answer)
    subject = re.compile(re.escape(f"{answers.texts.get(answer, answer)} "), re.IGNORECASE)
    for sentence in _sentences(rest):
        opener = phrases.EXPLAINS.match(sentence) or subject.match(sentence)
        if opener is None or _is_doubted(sentence[opener.end() :], answers, answer):
            return True
    return answers.has_rival(answer, rest)


def _favours(text: str, answers: Answers, answer: str) -> bool:
    """Whether the text speaks for another answer, or against this one."""
    sentences = _sentences(answers.without_own_text(answer, text))
    is_brief = len(text) <= _BRIEF_REMARK
    for sentence in sentences:
        if phrases.DISMISSES.match(sentence):
            is_against = f"({answer})" in sentence
        elif phrases.FAVOURS.search(sentence) or (is_brief and len(sentence) <= 2 * _LAST_WORDS):
            is_against = answers.has_rival(answer, sentence)
        else:
            is_end = sentence is sentences[-1] and text.endswith((".", ")"))
            stressed = sentence if is_brief else sentence[-_LAST_WORDS:] if is_end else ""
            is_against = answers.has_rival_label(answer, f"{stressed}.")
        if is_against:
            return True
    return False


def _prevails(
    answers: Answers,
    words: re.Match[str],
    answer: str,
    rivals: Sequence[Declaration],
    voice: _Voice,
    is_last: bool,
) -> bool:
    """Whether a statement outweighs what came before it. The firmer it is, the more it may face."""
    before, form = answers.passage[: words.start()], words.lastgroup
    stated = [each for each in rivals if each.form not in _LABEL_FORMS]
    cites_someone = phrases.SOURCE.search(before) is not None
    if voice is _Voice.FIRM and is_last and form != "heading":
        since = before[stated[-1].named.end :] if stated and stated[-1].named else ""
        # After one of the model's own, an answer may be a quotation, a guess or another question's.
        own = {each.form for each in stated if _voice(each.words)}
        is_uncorrected = "requested" in own and not phrases.CORRECTS.search(since)
        if is_uncorrected or (own and phrases.SOURCE.search(since)):
            return False
        is_announced = phrases.REOPENS.search(since) or (":" in words[0] and _sentences(since))
        is_uncontested = bool(not stated or is_announced) and not (rivals and cites_someone)
        return form == "requested" or is_uncontested
    if form == "requested" and voice is _Voice.REASONED and is_last and not stated:
        return True
    if cites_someone or (stated if is_last and form not in _LABEL_FORMS else rivals):
        return False
    if form == "heading" and is_last and not before.endswith(":\n"):
        return not _favours(before, answers, answer)
    if form == "heading":
        return not answers.has_rival_label(answer, before)
    return voice is not _Voice.LOOSE or not answers.has_rival(answer, before)


def _sentences(text: str) -> list[str]:
    return [each for each in phrases.SENTENCE_BREAK.split(text) if any(map(str.isalnum, each))]
