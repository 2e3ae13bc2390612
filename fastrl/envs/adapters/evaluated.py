"""Some of reasoning-gym's verifiers hand the answer to eval(), themselves or through sympy.

They run in the sandbox, and even there get only literals and arithmetic of bounded size: an answer that is
code could read the right one.
"""

import ast
import contextlib
import functools
import inspect
import math
import re
import sys
from typing import Any

from fastrl.envs.adapters.grader import Grader, grader_for

MAX_SECONDS = 10.0  # of computing, after which an answer is wrong
MAX_CHARACTERS = 10_000
MAX_DIGITS = 100_000
_FUNCTIONS = set("sin cos tan sec csc cot asin acos atan sinh cosh tanh exp log ln sqrt".split())  # noqa: SIM905
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.BitXor)
_FOR_SYMPY = re.compile(r"!|lambda|[\d.][eE][-+]?[\d_]{3}")  # a factorial, a function, a long exponent


def guarded_score(dataset: Any, answer: str | None, entry: dict[str, Any]) -> float:
    """The verifier's score, or 0 for an answer that it must not see or cannot read."""
    parts = getattr(dataset, "datasets", {})  # of a composite
    verifier = parts.get(entry["metadata"].get("source_dataset"), dataset)
    if answer and _evaluates(type(verifier).__module__) and not harmless(answer):
        return 0.0
    try:
        return _score(verifier, answer, entry)
    except (OSError, ImportError):  # the sandbox's, not the answer's
        raise
    except Exception:
        # Most of the library's verifiers catch this themselves and give 0. One that fails on the right
        # answer too is broken, and that error is no reward of 0.
        _score(verifier, entry["answer"], entry)
        return 0.0


def prepare(dataset: type) -> Grader | None:
    """The process for this class's verifier, if it needs one. A user's own class cannot be loaded there."""
    module = dataset.__module__
    return grader_for("reasoning_gym") if module.startswith("reasoning_gym.") and _evaluates(module) else None


def _score(verifier: Any, answer: str | None, entry: dict[str, Any]) -> float:
    if answer and (grader := prepare(type(verifier))):
        return grader.score(verifier.score_answer, answer, entry, seconds=MAX_SECONDS) or 0.0
    return float(verifier.score_answer(answer, entry))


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
