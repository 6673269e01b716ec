"""Judge what the model does with each choice that it mentions."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from farl_core.answers import _phrases as phrases
from farl_core.answers._mentions import Mention

# How far back a mention's context reaches. The bound keeps reading linear in the text.
_CONTEXT_CHARS = 200


class Stance(Enum):
    DECLARED = auto()  # "The answer is (B)."
    OPENING = auto()  # The passage begins "B. Paris".
    IMPLIED = auto()  # "... which corresponds to option B."
    WAVERING = auto()  # "Maybe the answer is (B)."
    REJECTED = auto()  # "(B) is incorrect."
    WITHDRAWN = auto()  # "(B) is not the answer."


class Claim(NamedTuple):
    """A stance on a mention. A hedge between choices has no letter."""

    stance: Stance
    letter: str | None
    mention: Mention


def find_claims(passage: str, mentions: Sequence[Mention]) -> Iterator[Claim]:
    """The model's own claims, in order. A choice that is only named or reported makes none."""
    sites = [_Site.of(passage, mentions, index) for index in range(len(mentions))]
    listed = _listed(sites)
    for site in sites:
        mention = site.mention
        stance = _stance(site, is_listed=mention in listed)
        if stance is None:
            continue
        is_rejection = stance in (Stance.REJECTED, Stance.WITHDRAWN)
        if not is_rejection and (stance := _in_own_voice(stance, passage, mention)) is None:
            continue
        letter = mention.letter if is_rejection or not site.is_hedged() else None
        yield Claim(stance, letter, mention)


def is_own_statement(passage: str, mention: Mention) -> bool:
    """Whether the clause of this mention is neither reported, supposed nor doubted."""
    return _in_own_voice(Stance.IMPLIED, passage, mention) is Stance.IMPLIED


class _Site(NamedTuple):
    """A mention among its neighbours. `lead` is the text since the previous one, bounded."""

    passage: str
    mention: Mention
    previous: Mention | None
    following: Mention | None
    lead: str

    @classmethod
    def of(cls, passage: str, mentions: Sequence[Mention], index: int) -> "_Site":
        mention = mentions[index]
        previous = mentions[index - 1] if index else None
        following = mentions[index + 1] if index + 1 < len(mentions) else None
        start = max(previous.end if previous else 0, mention.start - _CONTEXT_CHARS)
        return cls(passage, mention, previous, following, passage[start : mention.start])

    def is_followed_by(self, phrase: phrases.Phrase) -> bool:
        return phrase.match(self.passage, self.mention.end) is not None

    def opens_line(self) -> bool:
        on_new_line = self.previous is None or "\n" in self.lead
        return on_new_line and phrases.LINE_OPENS.search(self.lead) is not None

    def is_hedged(self) -> bool:
        """Whether another choice is offered in the same breath."""
        mention, previous, following = self.mention, self.previous, self.following
        is_joined = phrases.EITHER.fullmatch(self.lead) or phrases.BOTH.fullmatch(self.lead)
        if previous and previous.letter != mention.letter and is_joined:
            return True
        if following is None or following.letter == mention.letter:
            return False
        gap = (self.passage, mention.end, following.start)
        if phrases.EITHER.fullmatch(*gap):
            return True
        if phrases.BOTH.fullmatch(*gap):
            if mention.marked and not following.marked and following.start == mention.end + 1:
                return False  # The start of a choice's text, as in "(C) A and B".
            is_subject = phrases.PREDICATE.match(self.passage, following.end)
            return not is_subject or bool(phrases.ARE_RIGHT.match(self.passage, following.end))
        return bool(
            phrases.NEXT_LINE.fullmatch(*gap)
            and _are_consecutive(mention, following)
            and phrases.LINE_ENDS.match(self.passage, following.end)
        )


def _are_consecutive(first: Mention, second: Mention) -> bool:
    return bool(first.letter and second.letter == chr(ord(first.letter) + 1))


def _listed(sites: Sequence[_Site]) -> set[Mention]:
    """The mentions that head the lines of a walk through the options."""
    headings = [site for site in sites if site.opens_line()]
    listed: set[Mention] = set()
    for first, second in pairwise(headings):
        is_dismissed = second.is_followed_by(phrases.IS_WRONG)
        if _are_consecutive(first.mention, second.mention) and not is_dismissed:
            listed.add(first.mention)
            if second.mention.end < len(second.passage):
                listed.add(second.mention)
        if first.mention.letter != second.mention.letter and second.previous == first.mention:
            listed.add(second.mention)
    return listed


def _stance(site: _Site, *, is_listed: bool) -> Stance | None:
    mention, lead = site.mention, site.lead
    if site.is_followed_by(phrases.IS_ASKED):
        return None
    if site.is_followed_by(phrases.IS_NOT_THE_ANSWER) or site.is_followed_by(phrases.TAKEN_BACK):
        return Stance.WITHDRAWN
    if phrases.DECLARES.search(lead):
        begins_walk = site.opens_line() and is_listed and mention.letter == "A"
        is_wrong = site.is_followed_by(
            phrases.SEEMS_WRONG if lead.endswith("is ") else phrases.IS_WRONG
        )
        return None if is_wrong or (begins_walk and _is_discussed(site)) else Stance.DECLARED
    if phrases.NEGATES.search(lead):
        return Stance.WITHDRAWN if phrases.DENIES_ANSWER.search(lead) else Stance.REJECTED
    if site.is_followed_by(phrases.IS_WRONG) or site.is_followed_by(phrases.MARKED_WRONG):
        return Stance.REJECTED
    if site.is_followed_by(phrases.ONLY_IF) and not site.opens_line():
        return None
    if site.is_followed_by(phrases.IS_THE_ANSWER) or site.is_followed_by(phrases.ACCEPTS):
        return Stance.DECLARED
    if mention.marked and phrases.NAMES_BEST.search(lead):
        return Stance.DECLARED
    if site.is_followed_by(phrases.IS_CORRECT):
        return Stance.IMPLIED
    if is_listed:
        return None
    if mention.start == 0:
        return Stance.OPENING if _stands_as_reply(site) and not _begins_list(site) else None
    if phrases.CONCLUDES.search(lead) and site.is_followed_by(phrases.SENTENCE_ENDS):
        return Stance.DECLARED
    return Stance.IMPLIED if _is_pointed_to(site) else None


def _is_discussed(site: _Site) -> bool:
    return not site.is_followed_by(phrases.LINE_ENDS)


def _begins_list(site: _Site) -> bool:
    """Whether "A. ..." goes on to "B. ..." within its line."""
    following = site.following
    return (
        following is not None
        and _are_consecutive(site.mention, following)
        and site.passage[1] == site.passage[following.start + 1 : following.start + 2]
        and site.passage[following.start - 2 : following.start] == ". "
    )


def _stands_as_reply(site: _Site) -> bool:
    """Whether the passage's first words give a choice, and do not just take it as their subject."""
    mention = site.mention
    if not mention.marked:
        ending = phrases.SENTENCE_ENDS if mention.quotes_choice else phrases.TEXT_ENDS
        return site.is_followed_by(ending)
    if site.passage[1:2] in (".", ":", ")"):
        return True
    is_bare_label = not mention.quotes_choice and site.passage.startswith("(")
    return site.is_followed_by(phrases.TEXT_ENDS) or (
        is_bare_label and site.is_followed_by(phrases.NEW_STATEMENT)
    )


def _is_pointed_to(site: _Site) -> bool:
    mention = site.mention
    if site.opens_line() and site.is_followed_by(phrases.LINE_ENDS):
        return True
    if mention.marked and mention.quotes_choice and site.is_followed_by(phrases.LINE_ENDS):
        return site.previous is None and site.following is None
    is_label = mention.marked or mention.quotes_choice or phrases.IT_IS.search(site.lead)
    return bool(
        is_label and phrases.POINTS_TO.search(site.lead) and site.is_followed_by(phrases.TEXT_ENDS)
    )


def _in_own_voice(stance: Stance, passage: str, mention: Mention) -> Stance | None:
    """What is left of a stance once its clause's speaker and mood are taken into account."""
    context = passage[max(0, mention.start - _CONTEXT_CHARS) : mention.start]
    sentence = phrases.SENTENCE_BREAK.split(context)[-1]
    clause = phrases.OWN_VOICE.split(phrases.CONCESSION.sub("", sentence))[-1]
    if phrases.SUPPOSES.search(clause):
        return None
    is_reported = phrases.REPORTS.search(clause) or phrases.IS_ATTRIBUTED.match(
        passage, mention.end
    )
    if is_reported and not phrases.OWN_DECLARATION.search(clause):
        return Stance.DECLARED if phrases.ACCEPTS.match(passage, mention.end) else None
    return Stance.WAVERING if phrases.WAVERS.search(clause) else stance
