"""Reduce Markdown, LaTeX's layout and typography to plain text, alike for replies and answers."""

import re

BOX_OPEN, BOX_CLOSE = "\u27e6", "\u27e7"

TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2212\uff08\uff09\uff1a\u3010\u3011\u3002",
    "''\"\"----():[].",
)
# What stands between two braces, which may hold three more levels of them.
_INSIDE = r"(?: [^{}] | \{ " * 3 + r"[^{}]*+" + r" \} )*+" * 3

# In order: each rewrite sees the result of those above it.
_REWRITES = tuple(
    (re.compile(pattern, re.VERBOSE), replacement)
    for pattern, replacement in (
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
            rf"\\ (?: text (?: bf | it | rm )? | math (?: bf | rm | it ) ) \{{ ({_INSIDE}) \}}",
            r"\1",
        ),
        (rf"\\ (?: boxed | fbox ) [ ]? \{{ \s*+ ({_INSIDE}) \}}", rf"{BOX_OPEN}\1{BOX_CLOSE}"),
        (r"(?i: <answer> )", "\nAnswer: "),
        (r"(?i: </answer> ) | < \| \w{1,30} \| > | </s>", "\n"),
        (r"[^\S\n]+", " "),
        (r"[ ]? \n \s*", "\n"),
        (rf"\s {BOX_CLOSE}", BOX_CLOSE),
    )
)


def plain_text(text: str) -> str:
    """The text with single spaces and no blank lines. No sign that bears a meaning is lost."""
    text = text.translate(TYPOGRAPHY)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def last_boxed(text: str) -> str | None:
    """What the last box holds, unless it ends a list of boxes and so is only part of an answer."""
    before, _, last = plain_text(text).rpartition(BOX_OPEN)
    answer, closed, _ = last.partition(BOX_CLOSE)
    is_listed = re.search(rf"{BOX_CLOSE}(?:[ ,;]|and|or)*\Z", before)
    return answer if closed and not is_listed else None
