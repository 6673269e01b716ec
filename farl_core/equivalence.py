"""Whether two free-form answers are the same."""

import cmath
import re
import threading
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

_DECORATION = " *$`\"'“”"
_NUMERALS = "zero one two three four five six seven eight nine ten eleven twelve"
_SPELLINGS = (
    (r"\\(?:text|mathrm|textbf|mathbf)\s?\{([^{}]*)\}", r"\1"),
    (r"\\[][()!]|\\(?=\$)", ""),
    (r"\^\{?\\circ\}?", "°"),
    (r"(?:\s|\\[,; ]|~)+", " "),
    (r"[⁻⁰¹²³⁴-⁹]+", lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}"),
    (r"\u2212", "-"),
    (r"\u00d7", r"\\times "),
    (r"π", r"\\pi "),
    (r"√ ?(\w+)", r"\\sqrt{\1}"),
    (r"(?<=[A-Za-z)])_\{?(\d+)\}?", r"\1"),
)
_MEASURE = re.compile(
    r"""(?P<number> -?[\d.,/]+ )
        (?P<unit> °[CF]?
          | [ ](?!(?:hundred|thousand|\w+illion|dozen|pi|or|and|to)\b)[^\W\d_].* )?""",
    re.VERBOSE,
)
# math-verify reads letters as a product and a range as a difference, so that it finds "dog" equal
# to "god", H5N1 to H1N5, and 1914-1918 to 1939-1943.
_NOT_MATHEMATICS = re.compile(
    r"""(?<![\\A-Za-z]) (?!sqrt|sin|cos|tan|log|exp|ln|pi) [^\W\d_]{2,}
      | [A-Z]\d | ^\d+ (?:[ ]?[-\u2013:][ ]?\d+)+ $""",
    re.VERBOSE,
)
# Words, numbers, and the signs that change a meaning. A hyphen within a word is not one.
_TOKEN = re.compile(
    r"-?\d+(?:[.,/]\d+)* | [^\W_]+ | [+#=<>^%/\\] | -(?![^\W\d_]) | (?<!\S)-", re.VERBOSE
)
_ARTICLES = {"a", "an", "the"}


def plain(answer: str) -> str:
    """Without Markdown, LaTeX's spacing and a final full stop, and in one spelling of each sign."""
    for pattern, spelling in _SPELLINGS:
        answer = re.sub(pattern, spelling, answer)
    return answer.strip(_DECORATION).removesuffix(".").strip(_DECORATION)


@lru_cache(maxsize=4096)
def same_answer(first: str, second: str) -> bool:
    """Equal as mathematics where both are that, and otherwise as normalised text."""
    first, second = (_in_digits(plain(each)) for each in (first, second))
    if first == second:
        return True
    if (one := _MEASURE.fullmatch(first)) and (other := _MEASURE.fullmatch(second)):
        units = [_words(unit) for unit in (one["unit"], other["unit"]) if unit]
        agree = len(units) < 2 or units[0] == units[1]
        return agree and _same_mathematics(one["number"], other["number"])
    if all(re.search(r"[\d\\]", e) and not _NOT_MATHEMATICS.search(e) for e in (first, second)):
        return _same_mathematics(first, second)
    return _words(first) == _words(second) != []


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


def _in_digits(answer: str) -> str:
    numerals = _NUMERALS.split()
    return str(numerals.index(answer.lower())) if answer.lower() in numerals else answer


def _words(answer: str) -> list[str]:
    letters = unicodedata.normalize("NFKD", plain(answer).casefold())
    words = _TOKEN.findall("".join(each for each in letters if not unicodedata.combining(each)))
    return words[1:] if len(words) > 1 and words[0] in _ARTICLES and words[1].isalpha() else words


def _same_mathematics(first: str, second: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its time limits rest on signals, which only the main thread receives.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    # By default it drops units, so that 5m would equal 5s.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    latex = LatexExtractionConfig(normalization_config=normalization)
    one, other = (parse(f"${each}$", [latex], parsing_timeout=seconds) for each in (first, second))
    if not verify(one, other, timeout_seconds=seconds):
        return False
    try:
        # It rounds to six decimals, which makes all very small numbers equal.
        return cmath.isclose(complex(one[0]), complex(other[0]), rel_tol=1e-5)
    except (TypeError, ValueError, OverflowError):  # They are not plain numbers.
        return True
