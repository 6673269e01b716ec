"""The value of a short expression, with a bound on the work.

math-verify cannot do this for us. Its time limits rest on signals, which reach only the main
thread, and its parser alone can hang, reads `2(3)` as 5, and takes `R` for `r`.
"""

import math
import random
import re
import threading
from typing import Any

from mpmath import mp

Number = Any

# Values stay between 2^-BITS and 2^BITS, and are worked out so finely that adding the least to the
# greatest shows. So no tolerance is needed beyond the rounding of the last digits.
_BITS = 7_000
_PROBES = 4
_CONTEXT = mp.clone()
_CONTEXT.prec = 2 * _BITS + 256
_ROUNDING = _CONTEXT.ldexp(1, -2 * _BITS - 64)
# mpmath changes its context's precision while it works.
_LOCK = threading.Lock()

_FUNCTIONS = ("arcsin", "arccos", "arctan", "sin", "cos", "tan", "exp", "ln")
_CONSTANTS = {"π": _CONTEXT.pi, "e": _CONTEXT.e, "i": _CONTEXT.j}
_CLOSING = {"(": ")", "{": "}"}
_TOKEN = re.compile(rf"\d+\.?\d*|\.\d+|\\[a-z]+|{'|'.join(_FUNCTIONS)}|[A-Za-z]{{3,}}|\S")
_MIXED_NUMBER = re.compile(r"(?<![\w.^/])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))")


def same_value(first: str, second: str) -> bool:
    """Whether both are expressions, and agree wherever their variables are tried."""
    has_variables = any(map(str.isalpha, first + second))
    with _LOCK:
        try:
            for probe in range(_PROBES if has_variables else 1):
                one, other = (_Evaluation(each, probe).whole() for each in (first, second))
                if abs(one - other) > _ROUNDING * max(abs(one), abs(other)):
                    return False
        except (ValueError, ZeroDivisionError, RecursionError):
            return False
    return True


class _Evaluation:
    """Recursive descent. Raises ValueError at anything unknown, ambiguous or out of range."""

    def __init__(self, expression: str, probe: int) -> None:
        expression = _MIXED_NUMBER.sub(r"(\1+\2\4/\3\5)", expression)
        self._tokens = ["", *reversed(_TOKEN.findall(expression))]
        self._probe = probe

    def whole(self) -> Number:
        return self._sum_until("")

    def _take(self, *wanted: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in wanted else None

    def _sum_until(self, closing: str) -> Number:
        total = self._product()
        while self._tokens[-1] in ("+", "-"):
            term = self._product()
            cancels = abs(total + term) <= _ROUNDING * abs(term)
            total = _CONTEXT.zero if cancels else total + term
        if self._tokens.pop() != closing:
            raise ValueError
        return total

    def _product(self) -> Number:
        value, has_divided = self._power(), False
        while self._tokens[-1] not in ("", "+", "-", ")", "}"):
            sign = self._take("*", "/")
            # Neither `1/2x` nor `x2` has one reading.
            if sign is None and (has_divided or self._tokens[-1][-1].isdigit()):
                raise ValueError
            has_divided = sign == "/"
            value = _in_range(value / self._power() if has_divided else value * self._power())
        return value

    def _power(self) -> Number:
        if sign := self._take("+", "-"):
            return -self._power() if sign == "-" else self._power()
        value = self._atom()
        if self._take("!"):
            value = _in_range(_CONTEXT.mpf(math.factorial(_count(value))))
        if not self._take("^"):
            return value
        exponent = self._power()
        if abs(exponent) > _BITS:
            raise ValueError
        return _in_range(value**exponent)

    def _atom(self) -> Number:
        if not self._tokens[-1]:
            raise ValueError
        token = self._tokens.pop()
        if token in _CLOSING:
            return self._sum_until(_CLOSING[token])
        if token == r"\frac":
            return _in_range(self._atom() / self._atom())
        if token == r"\binom":
            return _CONTEXT.mpf(math.comb(_count(self._atom()), _count(self._atom())))
        if token == "√":
            return _CONTEXT.sqrt(self._atom())
        if token in _FUNCTIONS:
            return self._function(token)
        if token[-1].isdecimal():
            return _CONTEXT.mpf(token)
        if token in _CONSTANTS:
            return +_CONSTANTS[token]
        # `x(x+1)` is a product, but `f(x)` and `O(n)` are not.
        is_function = (token.isupper() or token in "fgh") and self._tokens[-1] == "("
        if len(token) == 1 and token.isalpha() and not is_function:
            # Both signs are tried, so that the root of a square is not taken for its base.
            size = random.Random(f"{token}{self._probe}").uniform(0.5, 3)
            return _CONTEXT.mpf(size if self._probe % 2 == 0 else -size)
        raise ValueError

    def _function(self, name: str) -> Number:
        is_enclosed = self._tokens[-1] in _CLOSING
        argument = self._atom()
        is_ambiguous = not is_enclosed and self._tokens[-1] not in ("", "+", "-", ")", "}", "*")
        if is_ambiguous or (name != "ln" and abs(argument) > _BITS):
            raise ValueError
        return _in_range(getattr(_CONTEXT, name.replace("arc", "a"))(argument))


def _in_range(value: Number) -> Number:
    if value and not abs(_CONTEXT.mag(value)) <= _BITS:
        raise ValueError
    return value


def _count(value: Number) -> int:
    if not _CONTEXT.isint(value) or not 0 <= value.real <= _BITS:
        raise ValueError
    return int(value.real)
