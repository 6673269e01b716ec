"""Whether two free-form answers are the same. In doubt they are not."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import Any

from farl_core.reading._arithmetic import same_value
from farl_core.reading._markup import BOX_CLOSE, BOX_OPEN, plain_text

_LONGEST_COMPARED = 300
NUMERALS = re.split(" ", "zero one two three four five six seven eight nine ten eleven twelve")
_SIGNS = {"π": r"\\pi|(?<![A-Za-z])pi", "√": r"\\?sqrt", "∞": r"\\infty", "*": r"\\times|\\cdot"}
_SIGNS |= {"≤": r"\\leq?", "≥": r"\\geq?", "≠": r"\\neq?", "\u222a": r"\\cup", "∩": r"\\cap"}
_THOUSANDS = r"(?<![\d.,(\[])\d{1,3}([, ])\d{3}(?:\1\d{3})*(?![\d/]|,\d)"
# In order: each rewrite sees the result of those above it.
_SPELLINGS: tuple[tuple[str, Any], ...] = (
    *((rf"(?:{written})(?![A-Za-z])", sign) for sign, written in _SIGNS.items()),
    (r"\\(?=(?:arc)?(?:sin|cos|tan)|exp|ln|log)", ""),
    (r"<=", "≤"),
    (r">=", "≥"),
    (r"[\u00d7\u00b7]|(?<=\d) ?x ?(?=10\^)", "*"),
    (r"(?<=\d)[eE]([-+]?\d+)\b", r"*10^{\1}"),
    (_THOUSANDS, lambda number: number[0].replace(number[1], "")),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
    (r"√\[(\d+)\]\{([^{}]*)\}", r"{{\2}^{1/\1}}"),
    (r"(?<=[A-Za-z)])_\{?(\d+)\}?", r"\1"),
    (r"\^\{?\\circ\}?| deg(?:rees?)?\b", "°"),
    (r"(?i)° ?(c(?=elsius|\b)|f(?=ahrenheit|\b))[a-z]*", lambda scale: f"°{scale[1].upper()}"),
    (r" per ?cent\b", "%"),
    (r"\^\{(-?\d+|\w)\}", r"^\1 "),
    (r"^\$ ?([\d.]+)$", r"\1 dollars"),
)
_SCRIPTS = {"<super>": "^{%s}", "<sub>": "_{%s}"}
_UNIT_SYMBOL = r"(?:[kcmnμMG]?(?:m|g|s|L|l|J|N|W|V|A|Hz|Pa|eV|mol|cal)|K|Ω|h|hr|min|ft|lb|oz|mph)"
# A plural counts things, unless it is a number itself, as "thirds" and "millions" are.
_UNIT = re.compile(
    rf"""°[CF]? | {_UNIT_SYMBOL} (?: \^-?\d[ ]? )? (?: / {_UNIT_SYMBOL} (?: \^\d )? )?
    | (?: (?: square | cubic ) [ ] )?
      (?! (?: halve | third | quarter | (?! mon ) [a-z]+th | {"|".join(NUMERALS)} | pair | dozen
            | [a-z]+teen | (?: twen | thir | for | fif | six | seven | eigh | nine ) tie | score
            | hundred | thousand | myriad | la(?:kh|c) | crore | [a-z]*illi(?:on|ard) | couple
            | time | plu | minu | les | square | cube | root | power | factorial | log | percent
          ) s \b )
      (?: [a-z]{{3,}}s | feet | people | men | women | children | dollar | hour | day | year )
      (?: [ ]old | [ ]per[ ] [a-z]+ )?""",
    re.VERBOSE,
)
_MEASURE = re.compile(r"(?P<number>[^°]*?[\d}π])(?: |(?=°|[a-z]{2}))(?P<unit>[^\W\d].*|°.*)")
_ASSIGNMENT = re.compile(r"([^\W\d]) ?(?:=|\\in\b) ?([^=]+)")
_INEQUALITY = re.compile(r"(?:([^<≤]+)([<≤]))? ?([^\W\d]) ?(?:([<≤])([^<≤]+))?")
_BRACKETED = re.compile(r"([(\[]|\\\{)(.+,.+?)([)\]]|\\\})")
# Read as arithmetic, "no" would equal "on", 1914-1918 would equal 1939-1943, and dates be ratios.
_NOT_ARITHMETIC = re.compile(r"[A-Za-z -]*|\d+(?: ?- ?\d+)+|\d+(?:/\d+){2,}|0\d+|\d+\.\d+\.\d.*")
# Words, numbers and signs. Only the punctuation of prose is left out.
_TOKEN = re.compile(
    r"""(?:(?<![\w)])-)?\d+(?:[.,]\d+)* | \.\d+ | [^\W\d_]+ | [^\w\s.,'"-]
    | (?<!\w\w)-(?!\w\w\w) | (?<![^\W\d])- | [-'](?!\w)""",
    re.VERBOSE,
)
# A capital A may be a name, as in "A minor".
_ARTICLE = re.compile(r"\A(?:a|(?i:an|the)) (?=[A-Za-z]{2})")


@lru_cache(maxsize=4096)
def same_answer(first: str, second: str) -> bool:
    """Equal as text without case, accents and the punctuation of prose, or else as mathematics."""
    if max(len(first), len(second)) > _LONGEST_COMPARED:
        return first == second
    first, second = _spelled(first), _spelled(second)
    (first, first_unit), (second, second_unit) = _measure(first), _measure(second)
    if first_unit and second_unit and first_unit.split() != second_unit.split():
        return False
    if all(_ARTICLE.match(each.lower()) for each in (first, second)):
        first, second = first[0].lower() + first[1:], second[0].lower() + second[1:]
    is_same_text = first == second != "" or _words(first) == _words(second) != []
    return is_same_text or _same_mathematics(first, second)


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


def is_unit(text: str) -> bool:
    """Whether a number keeps its value with this after it."""
    return _UNIT.fullmatch(text) is not None


def _overlap(first: str, second: str) -> bool:
    spaced = (f" {' '.join(_words(_spelled(each)))} ".casefold() for each in (first, second))
    shorter, longer = sorted(spaced, key=len)
    return shorter in longer or same_answer(first, second)


def _spelled(answer: str) -> str:
    """In one spelling of each sign and number."""
    answer = _normalised(re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", plain_text(answer)))
    answer = answer.replace("...", "\u2026").removesuffix(".").strip(f'" {BOX_OPEN}{BOX_CLOSE}')
    answer = re.sub(r"\A'(.*)'\Z", r"\1", answer)
    for pattern, spelling in _SPELLINGS:
        answer = re.sub(pattern, spelling, answer)
    return str(NUMERALS.index(answer.lower())) if answer.lower() in NUMERALS else answer.strip()


def _normalised(answer: str) -> str:
    """NFKC, which alone would flatten raised, lowered and double-struck signs into plain ones."""
    text = ""
    for kind, signs in groupby(answer, lambda sign: unicodedata.decomposition(sign).split(" ")[0]):
        plain = unicodedata.normalize("NFC" if kind == "<font>" else "NFKC", "".join(signs))
        text += _SCRIPTS.get(kind, "%s") % plain
    return unicodedata.normalize("NFC", text).replace("\u2044", "/").replace("\u2212", "-")


def _measure(answer: str) -> tuple[str, str]:
    """A number and its unit, or else the whole answer and no unit."""
    measure = _MEASURE.fullmatch(answer)
    if measure and is_unit(measure["unit"]) and same_value(measure["number"], measure["number"]):
        return measure["number"].strip(), measure["unit"]
    return answer, ""


def _words(answer: str) -> list[str]:
    # Accents go, but not the stroke that makes "≠" of "=".
    letters = (unicodedata.normalize("NFD", e)[0] if e < "\u0250" else e for e in answer)
    words = _TOKEN.findall(_ARTICLE.sub("", "".join(letters)))
    # Case tells symbols apart, as CO from Co and R/r from r/R.
    is_prose = answer.lower() == "no" or any(len(word) > 2 and word.isalpha() for word in words)
    return [word.casefold() for word in words] if is_prose else words


def _same_mathematics(first: str, second: str) -> bool:
    (name, first), (other_name, second) = _named_value(first), _named_value(second)
    if name and other_name and name != other_name:
        return False
    one, other = _BRACKETED.fullmatch(first), _BRACKETED.fullmatch(second)
    if one is None or other is None:
        sides, other_sides = first.split("="), second.split("=")
        return _same_items(sides, other_sides) or _same_items(sides[::-1], other_sides)
    items, other_items = one[2].split(","), other[2].split(",")
    if one[1] == r"\{":
        items, other_items = (sorted(map(str.strip, each)) for each in (items, other_items))
    return one.group(1, 3) == other.group(1, 3) and _same_items(items, other_items)


def _named_value(answer: str) -> tuple[str, str]:
    """`x = 6` as x and 6, and `x > 5` as x and an interval. Anything else has no name."""
    if (assigned := _ASSIGNMENT.fullmatch(answer)) and assigned[1] not in assigned[2]:
        return assigned[1], assigned[2]
    if not re.search("[<≤]", answer):
        answer = "".join(reversed(re.split("([>≥])", answer))).translate(str.maketrans(">≥", "<≤"))
    bounds = _INEQUALITY.fullmatch(answer.strip())
    if bounds is None or not (bounds[1] or bounds[5]):
        return "", answer
    low, from_sign, name, to_sign, high = bounds.groups()
    opening, closing = "[" if from_sign == "≤" else "(", "]" if to_sign == "≤" else ")"
    return name, f"{opening}{low or '-∞'},{high or '∞'}{closing}"


def _same_items(first: list[str], second: list[str]) -> bool:
    return len(first) == len(second) and all(map(_same_expression, first, second))


def _same_expression(first: str, second: str) -> bool:
    first, second = first.strip(), second.strip()
    if first.removeprefix("+") == second.removeprefix("+") != "":
        return True
    if _NOT_ARITHMETIC.fullmatch(first) or _NOT_ARITHMETIC.fullmatch(second):
        return False
    return same_value(*(re.sub(r" ?%$", "/100", each) for each in (first, second)))
