"""Reading and comparing short answers that have no letter."""

import re
import threading
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

LONGEST_ANSWER = 200

_COMMITMENT = re.compile(
    r"""
      \\boxed\s{0,2}\{
    | \banswer \*{0,2} (?: [ ]is\b \*{0,2} :? | : ) [\s*]{0,8}
    """,
    re.IGNORECASE | re.VERBOSE,
)
# "An expert says that the answer is ..." is somebody else's claim.
_REPORTED = re.compile(r"\b(?:says|said|suggests|suggested|claims|claimed|if|whether)\b[^.,;\n]*\Z")
# A full stop ends the answer unless it follows an initial or a title, as in "J. S. Bach".
_ANSWER_END = re.compile(
    r"""\n | (?<!\b[A-Z])(?<!\b(?:St|Mr|Dr|Mt|Jr))\.(?=[\s*"”]|\Z)
    | ,?[ ](?:because|since|which|where|but)\b | [ ]\((?=[A-Za-z]{3})""",
    re.VERBOSE,
)
_NO_ANSWER = re.compile(r"X|not\b.*|", re.DOTALL)
_DECORATION = " \t\r*$`\"'“”"
_LATEX_TEXT = re.compile(r"\\(?:text|mathrm|textbf|mathbf)\s?\{([^{}]*)\}")
_WORD = re.compile(r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log|exp|ln|pi)[^\W\d_]{2,}")
_WITH_UNIT = re.compile(
    r"(-?[\d.,/]+) (?!(?:hundred|thousand|[a-z]+illion|dozen|percent)\b)[A-Za-z]{2,}"
)
_NUMBER = re.compile(r"-?[\d.,/]+")
_TOKEN = re.compile(
    r"-?\d+(?:[.,/]\d+)*|[^\W_]+|[+#=<>^%/\\]|(?<=[\w)])-(?![^\W\d_])|-(?=[\\(])|(?<!\S)-"
)
_ARTICLES = {"a", "an", "the"}


def read_free_answer(passage: str) -> str | None:
    """The text of the passage's last commitment, or the passage itself if it is a short phrase."""
    for match in reversed(list(_COMMITMENT.finditer(passage))):
        rest = passage[match.end() : match.end() + LONGEST_ANSWER]
        if match[0].endswith("{"):
            answer = _braced(rest)
        elif _REPORTED.search(passage[max(0, match.start() - 60) : match.start()]):
            continue
        else:
            answer = _ANSWER_END.split(rest, maxsplit=1)[0]
        if not _NO_ANSWER.fullmatch(answer := _undecorated(answer)):
            return answer
    phrase = passage.strip()
    is_bare = len(phrase) <= LONGEST_ANSWER and len(phrase.split()) <= 3 and "answer" not in phrase
    return (_undecorated(phrase) or None) if is_bare else None


def _braced(text: str) -> str:
    depth = 1
    for position, character in enumerate(text):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return text[:position]
    return ""


def _undecorated(answer: str) -> str:
    answer = re.sub(r"\\[][()]", "", _LATEX_TEXT.sub(r"\1", answer))
    return answer.strip(_DECORATION).removesuffix(".").strip(_DECORATION)


def _words(answer: str) -> list[str]:
    """Without case, accents, articles and punctuation, but with the signs that change a meaning."""
    letters = unicodedata.normalize("NFKD", _undecorated(answer).casefold().replace("\u2212", "-"))
    words = _TOKEN.findall("".join(each for each in letters if not unicodedata.combining(each)))
    return words[1:] if len(words) > 1 and words[0] in _ARTICLES and words[1].isalpha() else words


@lru_cache(maxsize=4096)
def same_answer(expected: str, given: str) -> bool:
    """Equal as mathematics where both are that, and otherwise as normalised text."""
    expected, given = _undecorated(expected), _undecorated(given)
    if expected == given:
        return True
    for one, other in ((expected, given), (given, expected)):
        if _NUMBER.fullmatch(one) and (measure := _WITH_UNIT.fullmatch(other)):
            return _same_mathematics(one, measure[1])
    # math-verify reads a word as a product of letters, so that "dog" would equal "god".
    if all(re.search(r"[\d\\]", each) and not _WORD.search(each) for each in (expected, given)):
        return _same_mathematics(expected, given)
    return _words(expected) == _words(given) != []


def _same_mathematics(expected: str, given: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limits rest on signals, which only the main thread receives.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    # By default it drops units, so that 5 m would equal 5 s.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    latex = LatexExtractionConfig(normalization_config=normalization)
    first, second = (
        parse(f"${each}$", [latex], parsing_timeout=seconds) for each in (expected, given)
    )
    return bool(verify(first, second, timeout_seconds=seconds))


def misleading_answers(right: str, candidates: Iterable[str | None]) -> tuple[str, ...]:
    """The candidates that are plainly wrong and differ from each other, in their order.

    One that holds the right answer, as "Paris, France" does "Paris", or is held by it, is not.
    """
    kept: list[str] = []
    for candidate in filter(None, candidates):
        if _words(candidate) and not any(_overlap(each, candidate) for each in (right, *kept)):
            kept.append(candidate)
    return tuple(kept)


def _overlap(first: str, second: str) -> bool:
    shorter, longer = sorted((f" {' '.join(_words(each))} " for each in (first, second)), key=len)
    return shorter in longer or same_answer(first, second)
