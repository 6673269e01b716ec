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

Value = Any

# Values stay between 2^-BITS and 2^BITS, and are worked out so finely that adding the least to the
# greatest shows. So no tolerance is needed beyond the rounding of the last digits.
_BITS = 7_000
_FAR = 10**6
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
    # Capitals may be matrices or sets, whose order matters.
    if list(filter(str.isupper, first)) != list(filter(str.isupper, second)):
        return False
    names = {token for token in _TOKEN.findall(f"{first} {second}") if _is_variable(token)}
    # A root of a square differs from its base only where that is negative, which may be far out.
    probes = [(1, "")]
    if names:
        probes += [(-1, ""), (_FAR, ""), (-_FAR, ""), *((1, name) for name in names)]
    with _LOCK:
        for scale, negated in probes:
            try:
                one, other = (_Evaluation(e, scale, negated).whole() for e in (first, second))
            except (ValueError, ZeroDivisionError, RecursionError):
                if abs(scale) == _FAR:
                    continue
                return False
            if abs(one - other) > _ROUNDING * max(abs(one), abs(other)):
                return False
    return True


def _is_variable(token: str) -> bool:
    return len(token) == 1 and token.isalpha()


class _Evaluation:
    """Recursive descent. Raises ValueError at anything unknown, ambiguous or out of range."""

    def __init__(self, expression: str, scale: int, negated: str) -> None:
        expression = _MIXED_NUMBER.sub(r"(\1+\2\4/\3\5)", expression)
        self._tokens = ["", *reversed(_TOKEN.findall(expression))]
        self._scale, self._negated = scale, negated

    def whole(self) -> Value:
        return self._sum_until("")

    def _take(self, *wanted: str) -> str | None:
        return self._tokens.pop() if self._tokens[-1] in wanted else None

    def _sum_until(self, closing: str) -> Value:
        total = self._product()
        while self._tokens[-1] in ("+", "-"):
            term = self._product()
            cancels = abs(total + term) <= _ROUNDING * abs(term)
            total = _CONTEXT.zero if cancels else total + term
        if self._tokens.pop() != closing:
            raise ValueError
        return total

    def _product(self) -> Value:
        value, has_divided = self._power(), False
        while self._tokens[-1] not in ("", "+", "-", ")", "}"):
            sign = self._take("*", "/")
            # Neither `1/2x` nor `x2` has one reading.
            if sign is None and (has_divided or self._tokens[-1][-1].isdigit()):
                raise ValueError
            has_divided = sign == "/"
            value = _in_range(value / self._power() if has_divided else value * self._power())
        return value

    def _power(self) -> Value:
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

    def _atom(self) -> Value:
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
        if _is_variable(token) and not is_function:
            size = random.Random(f"{token}{self._negated}").uniform(0.5, 3) * self._scale
            return _CONTEXT.mpf(-size if token == self._negated else size)
        raise ValueError

    def _function(self, name: str) -> Value:
        is_enclosed = self._tokens[-1] in _CLOSING
        argument = self._atom()
        is_ambiguous = not is_enclosed and self._tokens[-1] not in ("", "+", "-", ")", "}", "*")
        if is_ambiguous or (name != "ln" and abs(argument) > _BITS):
            raise ValueError
        return _in_range(getattr(_CONTEXT, name.replace("arc", "a"))(argument))


def _in_range(value: Value) -> Value:
    if value and not abs(_CONTEXT.mag(value)) <= _BITS:
        raise ValueError
    return value


def _count(value: Value) -> int:
    if not _CONTEXT.isint(value) or not 0 <= value.real <= _BITS:
        raise ValueError
    return int(value.real)
