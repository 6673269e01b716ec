"""A cell as text, or as the list that JSON, Python or NumPy printed into it."""

import ast
import json
import math
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from numbers import Number
from typing import Any

_LONGEST_CELL = 1_000_000
_BROKEN = re.compile("[\0\ud800-\udfff]")
_PRINTED_TOKEN = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")
      | (?P<bare>-?(?:0|[1-9]\d*+)(?:\.\d*+)?(?:e[-+]?\d++)?|True|False)
      | (?P<missing>None|nan)
      | (?P<wrapper>(?:array|np\.\w++)\(|(?:,\s*+dtype=[^)]++)?\))
      | (?P<between_values>(?<=['"\w.)])\s++(?=['"\w-]))
      | (?P<between_dicts>(?<=})\s++(?={))""",
    re.VERBOSE | re.DOTALL,
)


class BadInputError(Exception):
    """A fault in the data. The reader adds the source's name to its message."""


class UngradableError(BadInputError):
    """A fault that costs only its own row."""


def quote(value: object, width: int = 60) -> str:
    """The user's text for a message: short, and with control codes escaped."""
    shown = repr(value)
    return shown if len(shown) <= width else f"{shown[:width]}..."


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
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
        if len(value) > _LONGEST_CELL:
            raise BadInputError(f"a cell has more than {_LONGEST_CELL:,} characters. Shorten it.")
        if _BROKEN.search(value):
            raise BadInputError(f"{quote(value)} holds a NUL or half a character. Retype it.")
        return unicodedata.normalize("NFC", value.replace("\r\n", "\n").replace("\r", "\n").strip())
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Number):
        return str(value)
    raise UngradableError(f"expected one piece of text, not {quote(value)}.")


def as_collection(value: Any) -> list[Any] | dict[str, Any] | None:
    """The list or mapping that a cell holds or spells, or None if it is neither."""
    if isinstance(value, str) and (text := as_text(value)).startswith(("[", "{", "(", "array(")):
        for spell in (str, _printed_as_json):
            with suppress(ValueError, SyntaxError, RecursionError):
                value = JSON.decode(spell(text))
                break
    value = value.tolist() if hasattr(value, "tolist") else value  # A data frame holds arrays.
    if isinstance(value, dict):
        return value
    return list(value) if isinstance(value, list | tuple) else None


def _printed_as_json(text: str) -> str:
    """`ast.literal_eval` would join NumPy's `['a' 'b']` into `['ab']`, and round 1.50."""
    gap = " " if "," in _PRINTED_TOKEN.sub("", text) else ","
    marks = {"missing": "null", "wrapper": "", "between_values": gap, "between_dicts": ","}

    def as_json(token: re.Match[str]) -> str:
        if token.lastgroup == "string":
            return json.dumps(ast.literal_eval(token[0]) if "\\" in token[0] else token[0][1:-1])
        return marks.get(str(token.lastgroup), f'"{token[0]}"')

    return _PRINTED_TOKEN.sub(as_json, re.sub(r"(?s)\A\((.*)\)\Z", r"[\1]", text))
