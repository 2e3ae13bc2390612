"""The math reward: numbers and words are compared here, and formulas by math-verify."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from fastrl.rewards.extraction import count_words, last_formula, marked_answer, plain, trim
from fastrl.rewards.numerals import Number, last_number, only_number
from fastrl.rewards.symbolic import equivalent
from fastrl.types import Message


def math_reward(
    completions: Sequence[str | list[Message]], answer: Sequence[Any], **kwargs: Any
) -> list[float]:
    """1.0 for each completion whose final answer equals its entry of `answer`, else 0.0.

    A gold answer is a number, LaTeX, plain words, a solution with \\boxed{} or ####, or a list of such
    alternatives. A completion's answer is its last \\boxed{}, or what follows ####, or its last number.
    """
    rewards = []
    for completion, gold in zip(completions, answer, strict=True):
        text = completion if isinstance(completion, str) else completion[-1].get("content") or ""
        options = gold if isinstance(gold, list | tuple) else [gold]
        rewards.append(float(any(_is_right(text, _read_gold(_as_text(option))) for option in options)))
    return rewards


def _as_text(gold: Any) -> str:
    gold = gold.item() if hasattr(gold, "item") else gold  # a NumPy or torch scalar
    if gold is None or (isinstance(gold, float) and not math.isfinite(gold)) or not str(gold).strip():
        raise ValueError(f"the gold answer is {gold!r}")
    if isinstance(gold, float):  # 15 digits drop the noise in 0.1 + 0.2
        return str(int(gold)) if gold.is_integer() else f"{gold:.15g}"
    return str(gold)


@functools.lru_cache(maxsize=1024)  # a group shares its gold answer
def _read_gold(text: str) -> Number | str:
    answer = marked_answer(text)
    if answer is None and count_words(text) > 2:  # a worked solution without a marker
        answer = last_formula(text)
        if answer is None or count_words(answer) > 0:  # prose between two prices is no formula
            return last_number(text) or text
    return only_number(plain(answer or text)) or trim(answer or text)


def _is_right(text: str, gold: Number | str) -> bool:
    marked = marked_answer(text)
    if isinstance(gold, Number):
        return _is_number(text, marked, gold)
    if _is_words(gold):
        return _ends_with(text, gold) if marked is None else _words(marked) == _words(gold)
    answer = marked or last_formula(text) or _unmarked_formula(text)
    return answer is not None and (_is_same_text(answer, gold) or equivalent(gold, trim(answer)))


def _is_number(text: str, marked: str | None, gold: Number) -> bool:
    if marked is None:
        number = last_number(text)
    else:
        bare = plain(marked)
        number = only_number(bare)
        if number is None and count_words(bare) > 1:  # "#### The answer is 7"
            number = last_number(bare)
        elif number is None and re.search(r"\d|\\", bare):
            return equivalent(_latex(gold), trim(marked))
    return number is not None and gold.matches(number)


def _unmarked_formula(text: str) -> str | None:
    """Bare mathematics after the last "is" or colon, or else the last number."""
    tail = re.split(r"\bis\b:?|: |\n", text.strip())[-1]
    if tail.strip() and count_words(tail) == 0:
        return tail
    number = last_number(text)
    return _latex(number) if number else None


def _latex(number: Number) -> str:
    top, bottom = number.value.as_integer_ratio()
    return str(top) if bottom == 1 else f"\\frac{{{top}}}{{{bottom}}}"


def _is_same_text(answer: str, gold: str) -> bool:
    return plain(answer).replace(" ", "") == plain(gold).replace(" ", "")


def _is_words(gold: str) -> bool:
    """Words never go to sympy, where they are products of letters and "no" equals "on"."""
    bare = plain(gold)
    if re.search(r"[\\^_=+*/<>{}\[\]|]", bare) or not _words(bare):
        return False
    return count_words(bare) > 0 or re.fullmatch(r"\(?[^\W\d]+\)?", bare) is not None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", plain(text).casefold())


def _ends_with(text: str, gold: str) -> bool:
    """Only one place counts, or listing every label would always score."""
    *before, stated = re.split(r"(?i)\banswer(?: is\b:?|\**:)", text)
    wanted = _words(gold)
    if before and _words(re.split(r"[.!;\n]\s|, because", stated.strip())[0]) == wanted:
        return True
    words = _words(text)
    lead, tail = words[: -len(wanted)], words[-len(wanted) :]
    return tail == wanted and not {"not", "or", "t"} & set(lead[-1:])  # "t" is the end of "isn't"
