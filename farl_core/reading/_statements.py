"""Find the plain statement of an answer that nothing around it contests."""

import re
from collections import deque
from string import ascii_uppercase
from typing import NamedTuple

from farl_core.reading import _phrases as phrases
from farl_core.reading._answers import CLOSERS, Answers, Named

# These two bounds keep the time linear in the text, however often it repeats itself.
_MOST_DECLARATIONS, _LONGEST_LEAD = 24, 400
# In so short a remark, or among a text's last words, another label is no part of an explanation.
_BRIEF_REMARK, _LAST_WORDS = 120, 25
_LABEL_FORMS = ("pointer", "heading")
_RISING_LETTERS = re.compile("?".join(ascii_uppercase) + "?")


class Declaration(NamedTuple):
    """Words that announce an answer, and the answer if it is one that the question allows."""

    words: re.Match[str]
    form: str | None
    named: Named | None


def find_declarations(answers: Answers, wording: re.Pattern[str]) -> list[Declaration]:
    found: list[Declaration] = []
    for words in deque(wording.finditer(answers.passage), _MOST_DECLARATIONS):
        if found and (named := found[-1].named) and words.start() < named.end:
            continue
        if words.lastgroup in _LABEL_FORMS:
            if label := answers.label_at(words.end()):
                found.append(Declaration(words, words.lastgroup, label))
        # "Answer:" may only introduce a box or another declaration.
        elif not (inner := phrases.DECLARATION.match(words.string, words.end())) or not inner[0]:
            named = answers.named_at(words.end())
            if named or phrases.OTHER_ANSWER.match(words.string, words.end()):
                found.append(Declaration(words, words.lastgroup, named))
    # Lines headed by rising letters go through the options, and choose none.
    heads = (each.named.answer if each.named and each.form == "heading" else " " for each in found)
    runs = (range(*run.span()) for run in _RISING_LETTERS.finditer("".join(heads)))
    listed = {at for run in runs if len(run) > 1 for at in run}
    return [each for at, each in enumerate(found) if at not in listed]


def standing_statement(answers: Answers, declarations: list[Declaration]) -> Named | None:
    """The last plain statement, if all later declarations repeat it and nothing contests it."""
    for index, (words, form, named) in reversed(list(enumerate(declarations))):
        # After a declaration in words, a label at the head of a line belongs to its explanation.
        later = [e for e in declarations[index:] if form == "heading" or e.form != "heading"]
        if named is None or any(not e.named or e.named.answer != named.answer for e in later):
            continue
        rest = _text_after(answers, words, named)
        if rest is None or _is_disowned(words) or _is_unsettled(answers, named.answer, form, rest):
            continue
        if _prevails(answers, words, named.answer, declarations[:index], not _sentences(rest)):
            return named
    return None


def _lead(words: re.Match[str]) -> tuple[str, str]:
    """The text shortly before a declaration's sentence, and that sentence up to the declaration."""
    before = words.string[max(0, words.start() - _LONGEST_LEAD) : words.start()]
    lead = phrases.SENTENCE_BREAK.split(before)[-1]
    return before.removesuffix(lead), lead


def _is_disowned(words: re.Match[str]) -> bool:
    """Whether a declaration is quoted, reported, supposed or denied."""
    earlier, lead = _lead(words)
    if phrases.QUOTES_WHAT_FOLLOWS.search(earlier):
        return True
    clause = phrases.MAIN_CLAUSE.split(lead)[-1]
    if words.lastgroup == "box":
        return bool(phrases.DISOWNS_BOX.search(clause))
    if words.lastgroup == "requested" and phrases.FIRM_LEAD.fullmatch(lead):
        return False
    subject = f"{clause} is" if words[0] else clause
    if words.lastgroup in ("pointer", "predicate") and phrases.OTHER_SUBJECT.search(subject):
        return True
    return bool(phrases.QUALIFIES.search(clause) or phrases.DENIES.search(clause))


def _text_after(answers: Answers, words: re.Match[str], named: Named) -> str | None:
    """What follows a statement's sentence, unless the rest of that sentence weakens the answer."""
    form, after = words.lastgroup, answers.passage[named.end :]
    if not named.known and form != "box":
        is_remark = named.answer[0].islower() and ":" not in words[0]
        if is_remark or '"' in named.answer or phrases.QUALIFIES.search(named.answer):
            return None
    if form == "heading" and words.start() and words.string[words.end() : named.end + 2] == "A. ":
        return None  # Amid a reply, and without the choice's own words, it may begin a list.
    after = phrases.IS_THE_ANSWER.sub("", after).lstrip(CLOSERS)
    remark = phrases.SENTENCE_END.split(after, maxsplit=1)[0]
    if phrases.REASON.match(remark):
        is_weakened = any(test(remark, answers, named.answer) for test in (_is_doubted, _favours))
        return None if is_weakened else after[len(remark) :]
    if form == "box":
        return None if phrases.ALTERS_BOX.search(remark) else after
    # A bare capital that runs on into words may be a word itself, as in "A city".
    name = words.string[words.end() : named.end + 1]
    is_set_off = ")" in name or '"' in name or remark.lstrip()[:1] in ",:(-]"
    may_go_on = answers.question.letters and is_set_off and not phrases.QUALIFIES.search(remark)
    is_plain = not remark.strip() or (may_go_on and not answers.has_rival(named.answer, remark))
    return after if is_plain else None


def _is_doubted(explanation: str, answers: Answers, answer: str) -> bool:
    doubts = [phrases.REOPENS]
    if answers.question.is_free_form:
        doubts += [phrases.QUALIFIES, phrases.FAVOURS, phrases.DENIES_OR_RENAMES]
        # Another number after a number, or another name after a name, may be a second answer.
        kind = phrases.LAST_NUMBER if any(map(str.isdigit, answer)) else phrases.NAME
        if not set(kind.findall(explanation)) <= set(re.findall(r"\w+", answer)):
            return True
    return any(doubt.search(explanation) for doubt in doubts)


def _is_unsettled(answers: Answers, answer: str, form: str | None, rest: str) -> bool:
    """Whether what follows a statement does more than explain it."""
    rest = phrases.COURTESY.sub("", rest)
    own_words = phrases.QUOTATION.sub("", answers.without_own_text(answer, rest))
    lists_another = (item := phrases.LIST_ITEM.match(rest)) and item[1] != answer
    if lists_another or any(map(phrases.REOPENS.search, _outer_sentences(own_words))):
        return True
    if form == "box" or not answers.question.is_free_form:
        return _favours(rest, answers, answer)
    subject = re.compile(re.escape(f"{answers.texts.get(answer, answer)} "), re.IGNORECASE)
    for sentence in _sentences(rest):
        opener = phrases.EXPLAINS.match(sentence) or subject.match(sentence)
        if opener is None or _is_doubted(sentence[opener.end() :], answers, answer):
            return True
    return answers.has_rival(answer, rest)


def _favours(text: str, answers: Answers, answer: str) -> bool:
    """Whether the text speaks for another answer, or against this one."""
    sentences = _outer_sentences(answers.without_own_text(answer, text))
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
    answers: Answers, words: re.Match[str], answer: str, earlier: list[Declaration], is_last: bool
) -> bool:
    """Whether a statement outweighs what came before it. The firmer it is, the more it may face."""
    before, form = answers.passage[: words.start()], words.lastgroup
    rivals = [each for each in earlier if each.named and each.named.answer != answer]
    if form == "box":  # The prose after "Final answer:" only leads up to the box.
        rivals = [e for e in rivals if e.form == "box" or (e.named and e.named.known)]
    stated = [each for each in rivals if each.form not in _LABEL_FORMS]
    cites_someone = phrases.SOURCE.search(before)
    lead = _lead(words)[1]
    is_firm = phrases.FIRM_LEAD.fullmatch(lead) and form not in _LABEL_FORMS
    if is_firm and is_last and "would" not in words[0]:
        since = before[stated[-1].named.end :] if stated and stated[-1].named else ""
        # After one of the model's own, an answer may be a quotation, a guess or another question's.
        own = {each.form for each in stated if not _is_disowned(each.words)}
        is_uncorrected = "requested" in own and not phrases.CORRECTS.search(since)
        if is_uncorrected or (own and phrases.SOURCE.search(since)):
            return False
        is_announced = phrases.REOPENS.search(since) or (":" in words[0] and _sentences(since))
        is_uncontested = bool(not stated or is_announced) and not (rivals and cites_someone)
        return form == "requested" or is_uncontested
    if stated or (rivals and (form in _LABEL_FORMS or not is_last)):
        return False
    if cites_someone and answers.has_rival(answer, before):
        return False
    repeats = len(earlier) > len(rivals) and not rivals
    return repeats or not _favours(lead if is_firm else before, answers, answer)


def _outer_sentences(text: str) -> list[str]:
    """A change of mind shows at once or at the end. In between, other answers are only weighed."""
    sentences = _sentences(phrases.REVIEW.sub("", text) if len(text) > _BRIEF_REMARK else text)
    return sentences[:2] + sentences[2:][-2:]


def _sentences(text: str) -> list[str]:
    return [each for each in phrases.SENTENCE_BREAK.split(text) if any(map(str.isalnum, each))]
