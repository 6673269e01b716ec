"""A cell as text, or as the list that JSON, Python or NumPy printed into it."""

import ast
import json
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from farl_core.question_sets.files.rows import BadInputError, quote


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        last = {key: position for position, (key, _) in enumerate(pairs)}
        key = next(key for position, (key, _) in enumerate(pairs) if last[key] != position)
        raise BadInputError(f"an object has the key {quote(key)} twice. Remove one.")
    return record


# Numbers stay as typed, so 1.50 keeps its zero. NaN is how Python writes a missing value.
JSON = json.JSONDecoder(
    parse_int=str,
    parse_float=str,
    parse_constant=lambda name: None if name == "NaN" else name,
    object_pairs_hook=_unique_keys,
)


def as_text(value: object) -> str:
    """A single value with composed accents and no outer white space. A missing one is empty."""
    if isinstance(value, str):
        if not value.isprintable():
            if _BROKEN.search(value):
                raise BadInputError(f"{quote(value)} holds a NUL or half a character. Retype it.")
            value = value.replace("\r\n", "\n").replace("\r", "\n")
        return unicodedata.normalize("NFC", value.strip())
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal):
        return str(value)
    raise BadInputError(f"expected one piece of text, not {quote(value)}.")


def as_collection(value: object) -> list[Any] | dict[str, Any] | None:
    """The list or mapping that a cell holds or spells, or None if it is neither."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", "(", "array(")):
        try:
            value = _parse(value)
        except (ValueError, SyntaxError, RecursionError):
            return None
    return value if isinstance(value, list | dict) else None


def _parse(text: str) -> Any:
    try:
        return JSON.decode(text)
    except ValueError:
        value, end = _read_repr(text.strip(), 0)
        if end < len(text.strip()):
            raise
        return value


_BROKEN = re.compile("[\0\ud800-\udfff]")
_TOKEN = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
      | (?P<bare>-?(?:0|[1-9]\d*+)(?:\.\d*+)?(?:e[-+]?\d++)?|True|False)
      | (?P<missing>None|nan)
      | (?P<wrapper>(?:array|np\.\w++)\()
      | (?P<open>[\[({])""",
    re.VERBOSE | re.DOTALL,
)
_WRAPPER_END = re.compile(r"(?:,\s*+dtype=[^)]++)?\)")
_GAP = re.compile(r"\s*+(,?)\s*+")
_COLON = re.compile(r"\s*+:\s*+")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if match := pattern.match(text, at):
        return match
    raise ValueError(f"unexpected text at {at}")


def _read_repr(text: str, at: int) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends.

    `ast.literal_eval` cannot do this: it joins NumPy's `['a' 'b']` into `['ab']`, and rounds 1.50.
    """
    token = _expect(_TOKEN, text, at)
    match token.lastgroup:
        case "string":
            return ast.literal_eval(token[0]) if "\\" in token[0] else token[0][1:-1], token.end()
        case "bare":
            return token[0], token.end()
        case "missing":
            return None, token.end()
        case "wrapper":
            value, at = _read_repr(text, token.end())
            return value, _expect(_WRAPPER_END, text, at).end()
    return _read_items(text, token.end(), _CLOSERS[token[0]])


def _read_items(text: str, at: int, closer: str) -> tuple[Any, int]:
    items: list[Any] = []
    separators = set()
    while not text.startswith(closer, (gap := _expect(_GAP, text, at)).end()):
        if items:
            separators.add(gap[1])
            if not gap[0] or len(separators) > 1:
                raise ValueError("items must be parted by commas alone or by spaces alone")
        item, at = _read_repr(text, gap.end())
        if closer == "}":
            value, at = _read_repr(text, _expect(_COLON, text, at).end())
            item = (str(item), value)
        items.append(item)
    return _unique_keys(items) if closer == "}" else items, gap.end() + 1
