"""Reduce Markdown, LaTeX and typography to plain text, alike for passages and for choices."""

import re

BOX_OPEN, BOX_CLOSE = "\u27e6", "\u27e7"

_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2212\u2013\uff08\uff09\uff1a\u3010\u3011", "''\"\"--():[]"
)
_BRACED = r"\{ ( (?: [^{}] | \{ [^{}]{0,80}+ \} ){0,300}+ ) \}"

# In order: each rewrite sees the result of those above it.
_REWRITES = tuple(
    (re.compile(pattern, re.VERBOSE), replacement)
    for pattern, replacement in (
        (r"\\ [()\[\]] | \\ (?: left | right | displaystyle ) \b | \\? \$ | \\! | `", ""),
        # An asterisk between digits or spaces is a product, not emphasis.
        (r"\*\* | __ | (?<! [\w ] ) \* | \* (?! [\w ] ) | (?<= [ ] ) \* (?= [A-Za-z(] )", ""),
        (r"\\ [,;: ] | \\ q?quad \b", " "),
        (r"\\%", "%"),
        (r"\{,\}", ","),
        (r"\\ (?: text (?: bf | it | rm )? | math (?: bf | rm | it ) )" + _BRACED, r"\1"),
        (r"\\ [dt]? frac \{ (-?\w{1,20}) \} \{ (\w{1,20}) \}", r"\1/\2"),
        (r"\\ (?: boxed | fbox ) [ ]?" + _BRACED, rf"{BOX_OPEN}\1{BOX_CLOSE}"),
        (r"<answer> ( [^<]{0,300}+ ) </answer>", rf"{BOX_OPEN}\1{BOX_CLOSE}"),
        (r"< \| \w{1,30} \| > | </s>", "\n"),
        (r"[^\S\n]+", " "),
        (r"[ ]? \n \s*", "\n"),
        (rf"{BOX_OPEN} \s", BOX_OPEN),
        (rf"\s {BOX_CLOSE}", BOX_CLOSE),
        (r"[(\[]{1,2} [ ]? ([A-Za-z]) [ ]? [)\]]", r"(\1)"),
        (r"(?<= \d ) , (?= \d{3} (?! \d ) )", ""),
        (r"(?<= \d ) \. 0++ (?! \d )", ""),
    )
)


def plain_text(text: str) -> str:
    """The text with single spaces, no blank lines, labels as `(A)` and numbers as `1200`."""
    text = text.translate(_TYPOGRAPHY)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()
