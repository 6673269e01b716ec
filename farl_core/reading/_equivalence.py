"""Whether a free-form answer is the same as a key. In doubt it is not."""

import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache

from farl_core.reading import _phrases as phrases
from farl_core.reading._markup import one_spelling
from farl_core.reading._mathematics import same_mathematics

_LONGEST_COMPARED, _LONGEST_UNIT = 300, 4
_PLAIN_NUMBER = re.compile(r"([-+]?\d*\.?\d+)(?:/0*([1-9]\d*))?")
_OPTION_LETTER = re.compile(r"(?i:option )?(?:\(([A-Za-z])\)|([A-Z])(?:[).:]|\Z))( .*)?")
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+")
_ASSIGNMENT = re.compile(r"(?:\A|(?<=,)) ?([A-Za-z]|\\[a-z]+) ?(?:=|\\in\b)")
# math-verify would parse words, H5N1, times, bases, spans and dates, and skip signs that it lacks.
_NOT_MATHEMATICS = re.compile(
    r"""[A-Za-z]{4} | [A-Za-z]{2} [ ] [A-Za-z] | [A-Za-z]\d | [A-Z] [ ]? \# [ ] [A-Z]
    | \d_ | (?<![_^]) \d [ ] \d | \d\.\d+\. | [^-+*/^=<>!|&\\()\[\]{}.,°#_ \dA-Za-z]
    | \A (?: [A-Za-z ]* | \d+ (?: [ ]?-[ ]? \d+ )+ | \d+ (?: /\d+ ){2,} ) \Z""",
    re.VERBOSE,
)
_BARE_PRODUCT = re.compile(r"(?<![\d_^])\d+(?= ?(?:[(\[{]|\\sqrt|\\binom))|\)(?= ?[(\d]|\\frac)")
_DECIMAL = re.compile(r"(\d*)\.(\d+)")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d*[1-9]0?")
_RELATION = re.compile(r"[=<>]|\\[lgn]eq?\b")
# A word in which case means nothing, unlike CO, R/r or the genotype AaBb.
_PROSE = re.compile(r"(?i)\Ano\Z|(?<![\w\\])(?!(?:(\w)\1)+\b)[^\W\d_]{3}")
_COMPOUNDS = {"/", "^", "square", "sq", "cubic"}
_SYMBOLS = {"meter": "m", "metre": "m", "centimeter": "cm", "kilometer": "km", "feet": "ft"}
_SYMBOLS |= {"inche": "in", "gram": "g", "kilogram": "kg", "pound": "lb", "minute": "min"}
_SYMBOLS |= {"hour": "h", "hr": "h", "liter": "L", "mile": "mi", "yard": "yd", "per": "/"}
# Words, numbers and signs. Only the punctuation of prose is left out.
_TOKEN = re.compile(
    r"""(?:(?<![\w)])-)?\d+(?:[.,]\d+)* | \.\d+ | [^\W\d_]+ | (?<=\d)_ | [^\w\s.,'"-]
    | (?<!\w\w)-(?!\w\w\w) | (?<![^\W\d])- | [-'](?!\w)""",
    re.VERBOSE,
)
# A capital A may be a name, as in "A minor".
_ARTICLE = re.compile(r"\A(?:a|(?i:an|the)) (?=[A-Za-z]{2})")


@lru_cache(maxsize=65536)
def same_answer(key: str, given: str, in_order: bool = False) -> bool:
    """Equal as text, as an option's letter, or in value with units that do not differ.

    The items of a list may come in any order, unless `in_order`.
    """
    if max(len(key), len(given)) > _LONGEST_COMPARED:
        return key == given
    key, given = one_spelling(key), one_spelling(given)
    if all(_ARTICLE.match(each.lower()) for each in (key, given)):
        key, given = key[0].lower() + key[1:], given[0].lower() + given[1:]
    if key == given != "" or _words(key) == _words(given) != []:
        return True
    if in_order and "," in key and key[0] not in "([":
        items = key.split(","), given.split(",")
        return len(items[0]) == len(items[1]) and all(map(same_answer, *items))
    if (letter := _OPTION_LETTER.fullmatch(key)) and not letter[3]:
        named = _OPTION_LETTER.fullmatch(given)
        if named is None or phrases.SECOND_OPTION.search(named[3] or ""):
            return False
        return (named[1] or named[2]).upper() == (letter[1] or letter[2]).upper()
    return _same_measure(key, given)


def _same_measure(key: str, given: str) -> bool:
    if lead := phrases.LEAD_TO_NUMBER.match(given):
        given = given if phrases.ALTERS_NUMBER.search(lead[0]) else given[lead.end() :]
    if _PLAIN_NUMBER.fullmatch(key):  # Then 5g is grams. In a key it may be algebra.
        given = re.sub(r"(?<=\d)[mgL]\Z", "", given)
    (value, key_unit), (given, unit) = _measure(key), _measure(given)
    if sum(map(str.isalpha, key_unit)) > _LONGEST_UNIT:
        return False
    key, shared = value, key_unit & unit
    # "Apples" may be "red apples", but "miles" are not "miles per hour".
    is_compound = (key_unit ^ unit) & _COMPOUNDS and any(map(str.isalpha, shared))
    is_same_unit = shared in (key_unit, unit) and not is_compound
    if key_unit and unit and not is_same_unit:
        return False
    if key_unit ^ unit == {"%"}:
        percent, share = (key, given) if key_unit else (given, key)
        return _same_value(key, given) or _same_value(rf"\frac{{{percent}}}{{100}}", share)
    return _same_value(key, given)


def misleading_answers(right: str, candidates: Iterable[str | None]) -> tuple[str, ...]:
    """The candidates that are plainly wrong and differ from each other, in their order.

    One that holds the right answer, as "Paris, France" does "Paris", or is held by it, is not.
    """
    kept: list[str] = []
    for candidate in filter(None, candidates):
        is_new = not any(_overlap(each, candidate) for each in (right, *kept))
        if is_new and any(map(str.isalnum, candidate)):
            kept.append(candidate)
    return tuple(kept)


def _overlap(first: str, second: str) -> bool:
    spaced = (f" {' '.join(_words(one_spelling(each)))} ".casefold() for each in (first, second))
    shorter, longer = sorted(spaced, key=len)
    return shorter in longer or same_answer(first, second)


def _words(answer: str) -> list[str]:
    # Accents go, but not the stroke that makes "≠" of "=".
    letters = (unicodedata.normalize("NFD", e)[0] if e < "\u0250" else e for e in answer)
    words = _TOKEN.findall(_ARTICLE.sub("", "".join(letters)))
    return [word.casefold() for word in words] if _PROSE.search(answer) else words


def _measure(answer: str) -> tuple[str, set[str]]:
    """A value and its unit's words, or else the whole answer and no unit."""
    measure = phrases.MEASURE.fullmatch(answer)
    if measure is None or phrases.ALTERS_NUMBER.search(measure["unit"] or ""):
        return answer, set()
    words = re.findall(r"\w+|\S", f"{measure['currency'] or ''} {measure['unit'] or ''}")
    singular = (re.sub(r"(?<=\w\w)s\Z", "", word) for word in words)
    return measure["sign"] + measure["value"], {_SYMBOLS.get(word, word) for word in singular}


def _same_value(key: str, given: str) -> bool:
    # 2,5 may be a decimal, so it equals 2.5, and is no list that equals 5,2.
    if _DECIMAL_COMMA.fullmatch(given):
        if _DECIMAL_COMMA.fullmatch(key):
            return key == given
        given = given if "," in key else given.replace(",", ".")
    key, given = (re.sub(r",? (?:and|or) ", ",", each) for each in (key, given))
    if ("=" in key) != ("=" in given) or "\\in " in key + given:
        if len({*_ASSIGNMENT.findall(key), *_ASSIGNMENT.findall(given)}) != 1:
            return False  # math-verify would take 8 for 2x = 8.
        key, given = (_ASSIGNMENT.sub("", each).strip() for each in (key, given))
    slashed = (re.sub(r"\A(-?)\\frac\{(.+)\}\{(\d+)\}\Z", r"\1\2/\3", e) for e in (key, given))
    one, other = map(_PLAIN_NUMBER.fullmatch, slashed)
    if one and other:
        return Fraction(one[1]) / int(one[2] or 1) == Fraction(other[1]) / int(other[2] or 1)
    bare = [_COMMAND.sub("#", each) for each in (key, given)]
    if any(map(_NOT_MATHEMATICS.search, bare)):
        return False
    # Most unequal pairs end here, and need no worker. It would also take R for r, and 1,1 for 1.
    outlines = [({*re.findall("[A-Za-df-hj-z]", each)}, each.count(",")) for each in bare]
    if _RELATION.search(key + given):
        if not re.search(r"[A-Za-z]|# ?=", "".join(bare)):
            return False  # Any two true statements would be equal.
    elif outlines[0] != outlines[1] and "\\pm" not in key + given:
        return False
    return same_mathematics(_exact(key), _exact(given))


def _exact(latex: str) -> str:
    """math-verify rounds decimals to six places, and reads 2(3) as the mixed number 2 + 3."""
    latex = _BARE_PRODUCT.sub(r"\g<0>\\cdot ", latex)
    return _DECIMAL.sub(lambda n: rf"{{\frac{{{n[1]}{n[2]}}}{{{10 ** len(n[2])}}}}}", latex)
