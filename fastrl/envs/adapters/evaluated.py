"""Some of reasoning-gym's verifiers hand the answer to eval(), themselves or through sympy.

They get only literals, and arithmetic of bounded size: no timeout could interrupt 9**9**9.
"""

import ast
import contextlib
import functools
import inspect
import math
import re
import sys
from typing import Any

MAX_CHARACTERS = 10_000
MAX_DIGITS = 100_000
_FUNCTIONS = set("sin cos tan sec csc cot asin acos atan sinh cosh tanh exp log ln sqrt".split())  # noqa: SIM905
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.BitXor)
_FOR_SYMPY = re.compile(r"!|lambda|[\d.][eE][-+]?[\d_]{3}")  # a factorial, a function, a long exponent


def guarded_score(dataset: Any, answer: str | None, entry: dict[str, Any]) -> float:
    """The verifier's score, or 0 for an answer that it must not see."""
    from reasoning_gym.factory import DATASETS

    source = DATASETS.get(entry["metadata"].get("source_dataset"), [type(dataset)])[0]  # of a composite
    if answer and _evaluates(source.__module__) and not harmless(answer):
        return 0.0
    return float(dataset.score_answer(answer, entry))


@functools.cache
def _evaluates(module: str) -> bool:
    try:
        source = inspect.getsource(sys.modules[module])
    except (OSError, TypeError, KeyError):
        return False
    return re.search(r"(?:\beval|parse_expr|sympify)\((?:[\w.]*answer|user_)", source) is not None


def harmless(answer: str) -> bool:
    if len(answer) > MAX_CHARACTERS or _FOR_SYMPY.search(answer):
        return False
    try:
        tree = ast.parse(answer.strip(), mode="eval").body
    except SyntaxError:  # it will not run there either
        return True
    except (ValueError, RecursionError, MemoryError):
        return False
    with contextlib.suppress(ValueError, TypeError, RecursionError, OverflowError):
        ast.literal_eval(tree)
        return True
    if isinstance(tree, ast.Name):
        return "_" not in tree.id  # not the verifier's own `oracle_answer`
    with contextlib.suppress(RecursionError):
        return _digits(tree) <= MAX_DIGITS
    return False


def _digits(node: ast.expr) -> float:
    """About the most that evaluating it can produce; infinite for whatever is not arithmetic."""
    match node:
        case ast.Constant(int() | float() as number):
            return abs(math.log10(number)) if number else 0.0
        case ast.Name(name) if len(name) == 1 or name == "pi":
            return 0.5 * (name in ("E", "pi"))
        case ast.UnaryOp(ast.UAdd() | ast.USub(), operand):
            return _digits(operand)
        case ast.BinOp(base, ast.Pow(), exponent):
            return _power(_digits(base), _digits(exponent))
        case ast.BinOp(left, operator, right) if isinstance(operator, _OPERATORS):
            return _digits(left) + _digits(right) + 0.3 * isinstance(operator, ast.Add | ast.Sub)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return _power(0.0, _digits(argument)) if name in ("exp", "sinh", "cosh") else _digits(argument)
        case ast.Call(ast.Name("Integral"), [integrand, ast.Name() as variable], []):  # some gold answers
            return _digits(integrand) + _digits(variable)
    return math.inf


def _power(base: float, exponent: float) -> float:
    return max(base, 0.3) * 10**exponent if exponent < 10 else math.inf
