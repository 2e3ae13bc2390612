"""Arithmetic by a small parser of its own: nothing is evaluated as code, and every step is bounded."""

import math
import operator
import re
from collections.abc import Callable
from decimal import Context, Inexact
from fractions import Fraction

from fastrl.envs.tools.tool import ToolError, tool

MAX_LENGTH = 1000
MAX_DEPTH = 50
MAX_DIGITS = 1000  # of any numerator or denominator on the way
_LIMIT = 10**MAX_DIGITS

Number = Fraction | float  # a float is inexact

_TOKEN = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|[a-z][a-z0-9]*|\*\*|//|\S")
_SPELLINGS = str.maketrans({"^": "**", "\u00d7": "*", "\u00b7": "*", "\u00f7": "/", "\u2212": "-", "π": "pi"})


def _calculate(expression: str) -> str:
    """Evaluate an arithmetic expression, such as (2 + 3) * 4^2 / sqrt(25)."""
    if len(expression) > MAX_LENGTH:
        raise ToolError(f"the expression is longer than {MAX_LENGTH} characters")
    parser = _Parser(_TOKEN.findall(expression.lower().translate(_SPELLINGS).rstrip("= \n")))
    try:
        value = parser.expression()
        parser.expect("")
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except OverflowError:
        raise ToolError("a number is too large or too small") from None
    return _show(value)


calculator = tool(_calculate, name="calculator", inline=True)


def _whole(value: Number) -> int:
    if value != int(value):
        raise ValueError
    return int(value)


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        size = math.log10(max(abs(base.numerator), base.denominator))
        if abs(exponent) * Fraction(size) <= MAX_DIGITS:
            return base**exponent
        if not (result := math.pow(base, exponent)):  # 1.001^5000 is small, though its digits are many
            raise OverflowError
        return result
    return math.pow(base, exponent)


def _sqrt(value: Number) -> Number:
    if isinstance(value, Fraction):
        root = Fraction(math.isqrt(value.numerator), math.isqrt(value.denominator))
        if root * root == value:
            return root
    return math.sqrt(value)


def _factorial(value: Number) -> int:
    if value > MAX_DIGITS:
        raise OverflowError
    return math.factorial(_whole(value))


def _comb(n: Number, k: Number) -> int:
    total, chosen = _whole(n), _whole(k)
    steps = min(chosen, total - chosen)
    if steps > 0 and steps * math.log10(total // steps) > MAX_DIGITS:  # at least (n/k)^k
        raise OverflowError
    return math.comb(total, chosen)


def _round(value: Number, places: Number = Fraction(0)) -> Number:
    """Halves go away from zero, as at school."""
    if abs(_whole(places)) > MAX_DIGITS:
        raise OverflowError
    scale = Fraction(10) ** _whole(places)
    return math.floor(abs(Fraction(value)) * scale + Fraction(1, 2)) / scale * (-1 if value < 0 else 1)


_OPERATORS: dict[str, tuple[int, Callable[..., Number]]] = {
    "+": (1, operator.add),
    "-": (1, operator.sub),
    "*": (2, operator.mul),
    "/": (2, operator.truediv),
    "//": (2, operator.floordiv),
    "%": (2, operator.mod),
    "**": (3, _power),
}
_CONSTANTS = {"pi": math.pi, "e": math.e}
_FLOATING = ("exp", "log", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan")
_FUNCTIONS: dict[str, Callable[..., Number]] = {
    "sqrt": _sqrt,
    "abs": abs,
    "round": _round,
    "floor": math.floor,
    "ceil": math.ceil,
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "factorial": _factorial,
    "comb": _comb,
    "gcd": lambda a, b: math.gcd(_whole(a), _whole(b)),
    "lcm": lambda a, b: math.lcm(_whole(a), _whole(b)),
    "ln": math.log,
    **{name: getattr(math, name) for name in _FLOATING},
}


def _apply(name: str, function: Callable[..., Number], *values: Number) -> Number:
    try:
        value = function(*values)
    except (TypeError, ValueError):
        raise ToolError(f"{name} is not defined for these arguments") from None
    if isinstance(value, float):
        if not math.isfinite(value):
            raise OverflowError
        return value
    if max(abs(value.numerator), value.denominator) >= _LIMIT:
        raise OverflowError
    return Fraction(value)


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self._tokens = ["", *reversed(tokens)]  # a stack; "" is the end

    def expression(self, precedence: int = 1, depth: int = 0) -> Number:
        if depth > MAX_DEPTH:
            raise ToolError(f"nested more than {MAX_DEPTH} levels deep")
        value = self._operand(depth + 1)
        if self._accept("!"):
            value = _apply("!", _factorial, value)
        while (symbol := self._tokens[-1]) in _OPERATORS and _OPERATORS[symbol][0] >= precedence:
            binding, function = _OPERATORS[self._tokens.pop()]
            right = self.expression(binding + (symbol != "**"), depth + 1)  # only powers group to the right
            value = _apply(symbol, function, value, right)
        return value

    def expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._unexpected(repr(token) if token else "an operator")

    def _operand(self, depth: int) -> Number:
        token = self._tokens[-1]
        if self._accept("-") or self._accept("+"):
            return self.expression(_OPERATORS["**"][0], depth) * (-1 if token == "-" else 1)
        if self._accept("("):
            value = self.expression(depth=depth)
            self.expect(")")
            return value
        if re.match(r"\.?[0-9]", token):
            if abs(int(token.partition("e")[2] or 0)) > MAX_DIGITS:
                raise OverflowError
            return _apply(token, Fraction, Fraction(self._tokens.pop()))
        if token in _CONSTANTS:
            return _CONSTANTS[self._tokens.pop()]
        if token not in _FUNCTIONS:
            raise self._unexpected(f"one of {', '.join(_FUNCTIONS)}" if token[:1].isalpha() else "a number")
        self._tokens.pop()
        self.expect("(")
        values = [self.expression(depth=depth)]
        while self._accept(","):
            values.append(self.expression(depth=depth))
        self.expect(")")
        return _apply(token, _FUNCTIONS[token], *values)

    def _accept(self, token: str) -> bool:
        if found := self._tokens[-1] == token:
            self._tokens.pop()
        return found

    def _unexpected(self, wanted: str) -> ToolError:
        token = self._tokens[-1]
        return ToolError(f"expected {wanted}, found {repr(token[:20]) if token else 'the end'}")


def _show(value: Number) -> str:
    if isinstance(value, float):
        return f"{value + 0.0:.12g}"  # adding 0.0 turns -0.0 into 0.0
    if value.denominator == 1:
        return str(value.numerator)
    context = Context(prec=40)
    decimal = context.divide(value.numerator, value.denominator)
    if not context.flags[Inexact]:
        return f"{decimal:f}"
    rounded = f"{decimal:.12g}"
    return f"{rounded} (exactly {value})" if len(str(value)) <= 40 else rounded
