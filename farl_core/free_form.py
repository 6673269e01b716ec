"""Reading a short answer that has no letter."""

import re
from collections.abc import Sequence

from farl_core.equivalence import plain, same_answer

LONGEST_ANSWER = 200

_COMMITMENT = re.compile(
    r"""
      (?P<box> \\boxed\s{0,2}\{ )
    | (?<!this[ ])(?<!that[ ]) \banswer \*{0,2} (?: [ ]is\b \*{0,2} :? | : ) [\s*]{0,8}
      (?: (?:probably|indeed|definitely|likely|therefore|actually|clearly|still) ,?[ ] )?
    """,
    re.IGNORECASE | re.VERBOSE,
)
# "An expert says that the answer is ..." is somebody else's claim.
_REPORTED = re.compile(r"\b(?:says|said|suggests|suggested|claims|claimed|if|whether)\b[^.,;\n]*\Z")
_POSSIBLE_END = re.compile(
    r"""[.?!](?=[\s*"”]|\Z) | ["”] | ,?[ ](?:because|since|which|where|but|right\?)
      | [ ]\((?=[A-Za-z]{3}) | \Z""",
    re.VERBOSE,
)
# A full stop after an initial or a title, as in "J. S. Bach".
_ABBREVIATED = re.compile(r"\b(?:[A-Z]|St|Mr|Dr|Mt|Jr|vs?)\Z")
_NO_ANSWER = re.compile(r"X|not\b.*|")


def read_free_answer(passage: str, known: Sequence[str] = ()) -> str | None:
    """The passage's last commitment, or the passage itself if it is a short phrase.

    An answer that equals a `known` one comes back in that spelling. Knowing them also settles where
    an answer ends, as with "Brown v. Board" against "Vitamin C. It prevents scurvy."
    """
    for match in reversed(list(_COMMITMENT.finditer(passage))):
        rest = passage[match.end() : match.end() + LONGEST_ANSWER]
        if match["box"]:
            readings = [_braced(rest)]
        elif _REPORTED.search(passage[max(0, match.start() - 60) : match.start()]):
            continue
        else:
            line = rest.partition("\n")[0].lstrip('"“')
            readings = [line[: end.start()] for end in _POSSIBLE_END.finditer(line)]
        if answer := _known_one(readings[::-1], known):
            return answer
        answer = plain(next((e for e in readings if not _ABBREVIATED.search(e)), readings[-1]))
        # Without a colon or a box, a small letter begins a remark: "the answer is consistent".
        is_remark = answer[:1].islower() and not match["box"] and ":" not in match[0]
        if not is_remark and not _NO_ANSWER.fullmatch(answer):
            return answer
    phrase = passage.strip()
    if len(phrase) > LONGEST_ANSWER:
        return None
    is_bare = len(phrase.split()) <= 3 and "answer" not in phrase
    return _known_one([phrase], known) or (plain(phrase) or None if is_bare else None)


def _known_one(readings: Sequence[str], known: Sequence[str]) -> str | None:
    return next((each for text in readings for each in known if same_answer(each, text)), None)


def _braced(text: str) -> str:
    depth = 1
    for position, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return text[:position]
    return ""
