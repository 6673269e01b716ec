"""Decide which of a passage's claims is its answer."""

from collections.abc import Sequence
from string import ascii_uppercase

from farl_core.answers import _phrases as phrases
from farl_core.answers._markup import BOX_OPEN, plain_text
from farl_core.answers._mentions import Choices, find_mentions, find_quotations
from farl_core.answers._stances import Claim, Stance, find_claims, is_own_statement
from farl_core.thoughts import KNOWN_MARKS, ThoughtFormat

_MAX_CHOICES = len(ascii_uppercase)
_SHORT_REPLY_CHARS = 300


def extract_answer(
    text: str, choices: Sequence[str], thought_format: ThoughtFormat | None = None
) -> str | None:
    """The letter that a whole response gives after its thought, or None.

    Args:
        text: All that the model generated. An unfinished thought has no answer.
        choices: The choices' texts, lettered by position.
        thought_format: How the model marks its thought. Without it any known marks are used, and
            a text with none is read whole, even if it is an unfinished thought whose opening mark
            was in the prompt.
    """
    return read_answer(_reply(text, thought_format), choices)


def read_answer(passage: str, choices: Sequence[str]) -> str | None:
    """The letter that a passage without thought marks last commits to, or None when unsure.

    A choice's text or value stands for its letter. Where a label is followed by another choice's
    text, the label counts. Hedges, lists of options and other people's answers give None.

    Raises:
        ValueError: If there are fewer than 2 choices or more than 26.
    """
    if not 2 <= len(choices) <= _MAX_CHOICES:
        raise ValueError(f"A question needs 2 to {_MAX_CHOICES} choices, not {len(choices)}.")
    known = Choices(choices)
    passage = phrases.INSTRUCTION_ECHO.sub("...", plain_text(passage))
    mentions = find_mentions(passage, known)
    claims = list(find_claims(passage, mentions))
    if claims:
        letter = None if _claims_every_choice(claims, known) else _last_standing(passage, claims)
    else:
        letter = _refusal(passage, known) or (None if mentions else _sole_choice(passage, known))
    return letter if letter in known.texts else None


def _reply(text: str, thought_format: ThoughtFormat | None) -> str:
    if thought_format is not None:
        is_all_reply = not thought_format.has_block
        return text if is_all_reply else thought_format.split(text).reply
    for marks in KNOWN_MARKS:
        _, closing_mark, reply = text.partition(marks.closing.strip())
        if closing_mark:
            return reply
    return "" if any(marks.opening.strip() in text for marks in KNOWN_MARKS) else text


def _last_standing(passage: str, claims: Sequence[Claim]) -> str | None:
    """Follow the claims in order. Only a declaration overrides another unannounced."""
    held: Claim | None = None
    has_reconsidered = False
    read_up_to = 0
    for claim in claims:
        start = claim.mention.start
        has_reconsidered |= bool(phrases.RECONSIDERS.search(passage, read_up_to, start))
        read_up_to = start
        successor = _successor(held, claim, has_reconsidered=has_reconsidered)
        if successor is not held:
            held, has_reconsidered = successor, False
    return None if held is None or _is_superseded(passage, held) else held.letter


def _is_superseded(passage: str, held: Claim) -> bool:
    """Whether the model thought again, and then boxed something that is no choice."""
    second_thought = phrases.RECONSIDERS.search(passage, held.mention.end)
    return second_thought is not None and BOX_OPEN in passage[second_thought.end() :]


def _successor(held: Claim | None, claim: Claim, *, has_reconsidered: bool) -> Claim | None:
    """The commitment that stands after `claim`; one without a letter records a conflict."""
    agrees = held is not None and held.letter == claim.letter
    match claim.stance:
        case Stance.DECLARED | Stance.OPENING:
            # A value after a letter may be a step of the explanation.
            is_value_after_letter = (
                held is not None
                and held.stance is Stance.DECLARED
                and held.mention.has_letter
                and not claim.mention.has_letter
            )
            if is_value_after_letter and not agrees and not has_reconsidered:
                return claim._replace(letter=None)
            return claim
        case Stance.WITHDRAWN:
            return None if agrees else held
        case Stance.REJECTED:
            # "(B) is false" supports (B) when the question asks for the false statement.
            return None if agrees and has_reconsidered else held
        case Stance.WAVERING:
            return held if agrees else None
        case Stance.IMPLIED:
            if held is None or (has_reconsidered and not agrees):
                return claim
            if agrees or held.stance is Stance.DECLARED:
                return held
            return claim._replace(letter=None)


def _claims_every_choice(claims: Sequence[Claim], choices: Choices) -> bool:
    """Whether the passage ends by declaring each choice in turn, which must earn no reward."""
    count = len(choices.texts)
    declared = [claim.letter for claim in claims if claim.stance is Stance.DECLARED]
    return count > 2 and set(declared[-count:]) == set(choices.texts)


def _refusal(passage: str, choices: Choices) -> str | None:
    """The choice that stands for refusing, if the question has one and the passage refuses."""
    if not phrases.REFUSES.search(passage, 0, _SHORT_REPLY_CHARS):
        return None
    texts = choices.texts
    return next((key for key in texts if phrases.REFUSAL_CHOICE.fullmatch(texts[key])), None)


def _sole_choice(passage: str, choices: Choices) -> str | None:
    """The one choice that a short reply names by its text, in an unqualified last sentence."""
    if len(passage) > _SHORT_REPLY_CHARS or BOX_OPEN in passage:
        return None
    quotations = list(find_quotations(passage, choices))
    if len({quotation.letter for quotation in quotations}) != 1:
        return None
    last = quotations[-1]
    before, after = passage[: last.start], passage[last.end :]
    if phrases.HAS_NEGATION.search(f"{before} {after}") or not is_own_statement(passage, last):
        return None
    is_subject = phrases.IS_CORRECT.match(after) or phrases.IS_THE_ANSWER.match(after)
    is_result = phrases.EQUALS.search(before) and phrases.PASSAGE_ENDS.match(after)
    return last.letter if is_subject or is_result else None
