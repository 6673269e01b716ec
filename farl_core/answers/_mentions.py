"""Find where a plain passage names a choice, by its letter or by its text."""

import re
from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from farl_core.answers import _phrases as phrases
from farl_core.answers._markup import BOX_CLOSE, BOX_OPEN, plain_text

_LABEL = re.compile(
    r"""
    (?<! [\w^\\] ) (?<! [a-z\d]/ ) (?: (?P<noun> (?i: option | choice | letter ) ) [ ] )?
    (?: \( (?P<enclosed> [A-Za-z] ) \)
      | \(? (?<! \w['.-] ) (?P<bare> [A-Za-z] ) (?! [\w^+=(] | ['.-] \w ) (?P<closer> [).:] )?
    )
    """,
    re.VERBOSE,
)
_PLACEHOLDER = "X"
_FILLER_BEFORE_TEXT = re.compile(r"""\s?[-:,.\u2014]?[ ]?["'(]?""")
_WORD_GOES_ON = re.compile(r"\w|[.,/^-]\d")
_WORD_FOLLOWS = re.compile(r" (?!(?:is|or|and|because|since|as|given|would|seems|but)\b)[\w(]")
_NAME = re.compile(r"\b(?!both )[a-z]{4,20} [a-z]\b")
_NAME_AT_END = re.compile(rf"{_NAME.pattern}\Z")
_NAME_CHARS = 24
_LETTER_ENDS = re.compile(rf"[).]?(?:\n|\Z|{BOX_CLOSE})|\)")
_TEXT_OPENERS = re.compile(r"""(?:["'(]|(?i:the|an?|about|approximately) )?""")


class Mention(NamedTuple):
    """A span that names a choice.

    Attributes:
        letter: May lie outside the question's letters. None where the span is ambiguous.
        marked: Whether it is plainly a label, as `(B)`, `option B` and a line's `B.` are.
        quotes_choice: Whether the span includes the choice's text.
        has_letter: False where the choice is named by its text alone.
    """

    letter: str | None
    start: int
    end: int
    marked: bool
    quotes_choice: bool
    has_letter: bool = True


class Choices:
    """A question's choices, ready to be matched against plain text."""

    def __init__(self, choices: Sequence[str]) -> None:
        self.texts = {
            letter: plain_text(choice).rstrip(". ")
            for letter, choice in zip(ascii_uppercase, choices, strict=False)
        }
        self._names = set(_NAME.findall("\n".join(self.texts.values()).lower()))

    def has_name(self, passage: str, end: int) -> bool:
        """Whether the letter before `end` ends a name that a choice uses, like "vitamin D"."""
        name = _NAME_AT_END.search(passage[max(0, end - _NAME_CHARS) : end].lower())
        return name is not None and name[0] in self._names

    def end_of_text(self, letter: str, passage: str, start: int) -> int | None:
        """Where this choice's text ends, if the passage quotes it from `start`."""
        text = self.texts.get(letter, "")
        end = start + len(text)
        if not text or passage[start:end].lower() != text.lower():
            return None
        return None if _WORD_GOES_ON.match(passage, end) else end

    def quoted_at(self, passage: str, start: int) -> Mention | None:
        """The longest choice whose text begins at `start`."""
        ends = {
            letter: end
            for letter in self.texts
            if (end := self.end_of_text(letter, passage, start)) is not None
        }
        if not ends:
            return None
        end = max(ends.values())
        longest = [letter for letter in ends if ends[letter] == end]
        if len(longest) > 1:
            # Choices can differ by case alone, as genotypes do.
            longest = [letter for letter in longest if self.texts[letter] == passage[start:end]]
        # "Yes, bec" quotes the choice "Yes", but may be the start of "Yes, because ...".
        read_on = passage[start : end + 2].lower()
        may_be_longer = len(read_on) == end + 2 - start and any(
            text.lower().startswith(read_on) for text in self.texts.values()
        )
        letter = longest[0] if len(longest) == 1 and not may_be_longer else None
        return Mention(letter, start, end, marked=False, quotes_choice=True, has_letter=False)


def find_mentions(passage: str, choices: Choices) -> list[Mention]:
    """Every label, and every choice's text that stands where an answer is due, in order.

    A label takes in its choice's text, so the letters of `(C) Both A and B` are not mentions.
    """
    answer_slots = {0, *(lead.end() for lead in phrases.ANSWER_SLOT.finditer(passage))}
    found = {
        label.start: label
        for match in _LABEL.finditer(passage)
        if (label := _label(match, choices, is_due=match.start() in answer_slots))
    }
    alternatives = {
        joint.end()
        for label in found.values()
        if (joint := phrases.EITHER.match(passage, label.end))
    }
    for slot in answer_slots | alternatives:
        if quotation := _quotation(passage, slot, choices):
            found[slot] = _settle(found.get(slot), quotation)

    mentions: list[Mention] = []
    for start in sorted(found):
        if not mentions or start >= mentions[-1].end:
            mentions.append(found[start])
    return mentions


def find_quotations(passage: str, choices: Choices) -> Iterator[Mention]:
    """Every place where the passage has a choice's text, whatever the words around it."""
    texts = sorted(filter(None, choices.texts.values()), key=len, reverse=True)
    any_text = rf"(?<![\w./^-])(?:{'|'.join(map(re.escape, texts))})(?!\w)"
    for match in re.finditer(any_text, passage, re.IGNORECASE):
        if quotation := choices.quoted_at(passage, match.start()):
            yield quotation


def _label(match: re.Match[str], choices: Choices, *, is_due: bool) -> Mention | None:
    """The mention that a lone letter makes, unless it is a word, a name or a variable."""
    passage, (start, end) = match.string, match.span()
    written = match["enclosed"] or match["bare"]
    letter = written.upper()
    marked = _is_marked(match, is_due=is_due)
    if written.islower():
        stands_alone = match["enclosed"] or _LETTER_ENDS.match(passage, match.end("bare"))
        if not (stands_alone and (is_due or match["noun"])):
            return None
    # A declared letter that the question lacks still ends the earlier commitment.
    if letter not in choices.texts and (letter == _PLACEHOLDER or not (marked and is_due)):
        return None
    if not marked and not is_due and choices.has_name(passage, match.end("bare")):
        return None

    text_end = _end_of_own_text(passage, end, letter, choices)
    if not marked and not match["closer"] and _WORD_FOLLOWS.match(passage, end):
        # "A" may be the article, "I" the pronoun, and any capital a name, as in "B cells".
        is_confirmed = text_end is not None and is_due and start > 0
        if not is_confirmed and (is_due or letter in "AI"):
            return None
    if match["closer"] in (".", ":"):
        end -= 1
    return Mention(letter, start, text_end or end, marked, text_end is not None)


def _is_marked(match: re.Match[str], *, is_due: bool) -> bool:
    passage, (start, end) = match.string, match.span()
    opens_line = passage[start - 1 : start] in ("", "\n")
    is_cut_short = is_due and passage[start] == "(" and end == len(passage)
    return bool(
        match["enclosed"]
        or match["noun"]
        or match["closer"] == ")"
        or (match["closer"] and opens_line)
        or is_cut_short
    )


def _end_of_own_text(passage: str, label_end: int, letter: str, choices: Choices) -> int | None:
    filler = _FILLER_BEFORE_TEXT.match(passage, label_end)
    for start in range(label_end, (filler.end() if filler else label_end) + 1):
        if end := choices.end_of_text(letter, passage, start):
            return end
    return None


def _quotation(passage: str, slot: int, choices: Choices) -> Mention | None:
    """The choice's text at this slot, unless it only begins a longer statement."""
    opener = _TEXT_OPENERS.match(passage, slot)
    for start in (slot, opener.end() if opener else slot):
        quotation = choices.quoted_at(passage, start)
        if quotation is None:
            continue
        may_have_unit = slot > 0 and passage[quotation.end - 1].isdigit()
        if passage[slot - 1 : slot] == BOX_OPEN and not may_have_unit:
            is_whole = passage.startswith(BOX_CLOSE, quotation.end)
        else:
            ending = phrases.VALUE_ENDS if may_have_unit else phrases.TEXT_ENDS
            is_whole = ending.match(passage, quotation.end) is not None
        if is_whole:
            listing = phrases.LIST_GOES_ON.match(passage, quotation.end)
            if listing and choices.quoted_at(passage, listing.end()):
                return quotation._replace(start=slot, letter=None)
            return quotation._replace(start=slot)
    return None


def _settle(label: Mention | None, quotation: Mention) -> Mention:
    """Choose between two readings of one place, for choices whose text looks like a label."""
    if label is None:
        return quotation
    if quotation.end > label.end:
        return quotation
    if label.marked or label.quotes_choice or label.letter == quotation.letter:
        return label
    return label._replace(letter=None)
