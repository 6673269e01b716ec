"""Reduce Markdown, LaTeX's layout and typography to plain text, alike for replies and keys."""

import re
from itertools import groupby
from unicodedata import decomposition, normalize

BOX_OPEN, BOX_CLOSE = "\u27e6", "\u27e7"

# Full-width forms stand at a fixed distance from ASCII.
TYPOGRAPHY = str.maketrans(
    {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}
    | dict(zip("\u2018\u2019\u201c\u201d\u300c\u300d\u3010\u3011", '\'\'""""[]', strict=True))
    | dict.fromkeys("\u2010\u2011\u2013\u2212", "-")
    | {"\u3002": ". ", "\uff0c": ", ", "\u3001": ", "}
)
# What stands between two braces, which may hold six more levels of them.
_INSIDE = r"(?: [^{}] | \{ " * 6 + r"[^{}]*+" + r" \} )*+" * 6

# In order: each rewrite sees the result of those above it.
_REWRITES = tuple(
    (re.compile(pattern, re.VERBOSE), replacement)
    for pattern, replacement in (
        (r"(: \** [ ]*+ \n \s*+ ) [-*>\u2022] [ ] (?= .{1,200} \s*+ \Z )", r"\1"),
        (r"(?<! \\ ) \\ [()\[\]!] | \\ (?: left | right | displaystyle ) \b | ```\w*\n | `", ""),
        (r"\\ (?: begin | end ) \{ (?: equation | align ) \*? \} | [\u2705\u2714]", ""),
        # A dollar sign without a partner is a currency, and an asterisk a product or a name's.
        (r"(?<! \\ ) \$\$? ( (?: \\\$ | [^$] ){1,300}+ ) \$\$? (?! \d )", r"\1"),
        (r"(?<= [\w)] ) \*\* (?= -?\d )", "^"),
        (r"\*\* | </? (?: b | strong | em ) > | ~~ [^~\s] [^~]{0,300}+ ~~", ""),
        (r"(?<! [\w)] ) \* ( [^*\s] [^*\n]{0,300}+ ) \* (?! \w )", r"\1"),
        (r"\b _{1,2} (?! [a-z]{1,30} _ ) ( [^_\n]{1,300}+ ) _{1,2} \b", r"\1"),
        (r"(?<! \\ ) \\ [,;: ] | \\ q?quad \b", " "),
        (r"\\ ([%$]) | \{ (,) \}", r"\1\2"),
        (
            rf"\\ (?: (?: text | math ) (?: bf | it | rm )? | mbox ) \{{ ({_INSIDE}) \}}",
            r"\1",
        ),
        (r"(?<= \\boxed ) [ ] (\w+)", r"{\1}"),
        (rf"\\ (?: boxed | fbox ) [ ]? \{{ \s*+ ({_INSIDE}) \}}", rf"{BOX_OPEN}\1{BOX_CLOSE}"),
        (r"(?i: <answer> )", "\nAnswer: "),
        (r"(?i: </answer> ) | < \| \w{1,30} \| > | </s>", "\n"),
        (r"[^\S\n]+", " "),
        (r"[ ]? \n \s*", "\n"),
        (rf"\s {BOX_CLOSE}", BOX_CLOSE),
    )
)
NUMERALS = re.split(" ", "zero one two three four five six seven eight nine ten eleven twelve")
_SIGNS = {"π": "pi", "√": "sqrt", "∞": "infty", "≤": "le", "<=": "le", "≥": "ge", ">=": "ge"}
_SIGNS |= {"±": "pm", "\u00d7": "times", "\u00b7": "cdot", "\u222a": "cup", "θ": "theta"}
_SIGNS |= {"÷": "div", "\u03b1": "alpha", "β": "beta", "λ": "lambda", "ω": "omega"}
_SPELLINGS = (
    *((sign, rf"\\{command} ") for sign, command in _SIGNS.items()),
    (r"(?<![A-Za-z\\])(pi|sqrt|sin|cos|tan|exp|ln|log)(?![A-Za-z])", r"\\\1"),
    (r"\\[dt]frac", r"\\frac"),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"\\sqrt ?(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"(?<=\d) \(([A-Za-z $%/]+)\)\Z", r" \1"),
    (r"(?<=\d) (?:square|sq\.?) ([a-z]+)", r" \1^2"),
    (r"(?<=\d) cubic ([a-z]+)", r" \1^3"),
    (r" ?mph\b", " miles per hour"),
    (r"(?<=\d) million\b", "e6"),
    (r"(?<=\d) billion\b", "e9"),
    (r"(?<=\d) ?x ?(?=10\^)", r"\\times "),
    (r"(?<=\d)[eE]([-+]?\d+)\b", r"\\times 10^{\1}"),
    (r"\^(-\d+|\d\d+)", r"^{\1}"),
    (r"([_^])\{(\w)\}(?!\d)", r"\1\2"),
    (r"\^\{?\\circ\}?| deg(?:rees?)?\b", "°"),
    (r"° ?([CF])(?:elsius|ahrenheit)?\b", r"°\1"),
    (r" per ?cent\b", "%"),
    (r" dollars?\b", "$"),
    (r" euros?\b", "€"),
)
_THOUSANDS = re.compile(r"(?<![\d.,(\[{])[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?![\d/]|,\d)")
_SCRIPTS = {"<super>": "^{%s}", "<sub>": "_{%s}", "<fraction>": " %s"}


def plain_text(text: str) -> str:
    """The text with single spaces and no blank lines. No sign that bears a meaning is lost."""
    text = text.translate(TYPOGRAPHY)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def one_spelling(answer: str) -> str:
    """A short answer with each sign and number spelled in one way, as LaTeX where it can be."""
    text = ""
    # NFKC alone would flatten raised, lowered and double-struck signs into plain ones.
    for kind, signs in groupby(plain_text(answer), lambda c: decomposition(c).partition(" ")[0]):
        plain = normalize("NFC" if kind == "<font>" else "NFKC", "".join(signs))
        text += _SCRIPTS.get(kind, "%s") % plain
    text = normalize("NFC", text).translate(TYPOGRAPHY).replace("\u2044", "/")
    text = text.replace("...", "\u2026").removesuffix(".").strip(f'" {BOX_OPEN}{BOX_CLOSE}')
    text = _THOUSANDS.sub(lambda n: n[0].replace(n[1], ""), re.sub(r"\A'(.*)'\Z", r"\1", text))
    for pattern, spelling in _SPELLINGS:
        text = re.sub(pattern, spelling, text)
    first, space, rest = " ".join(text.split()).partition(" ")
    first = str(NUMERALS.index(first.lower())) if first.lower() in NUMERALS else first
    return first + space + rest


def last_boxed(text: str) -> str | None:
    """What the last box holds, unless it ends a list of boxes and so is only part of an answer."""
    before, _, last = plain_text(text).rpartition(BOX_OPEN)
    answer, closed, _ = last.partition(BOX_CLOSE)
    is_listed = re.search(rf"{BOX_CLOSE}(?:[ ,;]|and|or)*(?:\w ?= ?)?\Z", before)
    return " ".join(answer.split()) if closed and not is_listed else None
