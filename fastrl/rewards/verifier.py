"""The math reward: read the reply's final answer, and compare it with the gold answer."""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastrl.rewards import choices
from fastrl.rewards.answers import as_messages, text_of
from fastrl.rewards.extraction import Final, final_answer, opens_reasoning
from fastrl.rewards.numerals import last_numeral
from fastrl.rewards.prose import count_words, expressions, formulas, plain, trim
from fastrl.rewards.quantities import gold_number, is_right_quantity
from fastrl.types import Message, Prompt

_GOLD_KEYS = {"target", "answer", "answers", "ground_truth", "value"}


def math_reward(
    completions: Sequence[str | list[Message]], answer: Sequence[Any], **kwargs: Any
) -> list[float]:
    """1.0 for each completion whose final answer equals its entry of `answer`, else 0.0.

    A gold answer is a number, LaTeX, a letter, plain words, a worked solution, or a list of such
    alternatives. Reasoning is not graded. Given `prompts`, an answer that only repeats the question is wrong.
    """
    prompts = kwargs.get("prompts")
    rewards = []
    for completion, gold, prompt in zip(completions, answer, prompts or [""] * len(answer), strict=True):
        golds = [_read_gold(option) for option in alternatives(gold)]
        text = completion if isinstance(completion, str) else completion[-1].get("content") or ""
        question, begun = _question(prompt)
        reply = "<think>" * opens_reasoning(begun) + text
        rewards.append(float(any(_is_right(reply, option, question) for option in golds)))
    return rewards


def alternatives(gold: Any) -> list[str]:
    """The answers that a gold answer allows, in any of the shapes that data sets give it."""
    gold = gold.tolist() if hasattr(gold, "tolist") else gold  # NumPy's or torch's
    if isinstance(gold, Mapping):
        fields = {key: value for key, value in gold.items() if value is not None}
        if len(fields) != 1 or not fields.keys() <= _GOLD_KEYS:
            raise ValueError(f"the gold answer is {gold!r:.80}, which needs a reward function of its own")
        return alternatives(*fields.values())
    if isinstance(gold, str) and re.match(r'\s*[\[{]\s*"', gold):
        try:
            gold = json.loads(gold)
        except (ValueError, RecursionError):
            return [gold]
        return alternatives(gold)
    if isinstance(gold, list | tuple) and gold:
        return [text for option in gold for text in alternatives(option)]
    if (
        gold in (None, [], ())
        or (isinstance(gold, float) and not math.isfinite(gold))
        or not str(gold).strip()
    ):
        raise ValueError(f"the gold answer is {gold!r}")
    if isinstance(gold, float):  # 15 digits drop the noise in 0.1 + 0.2
        return [str(int(gold)) if gold.is_integer() else f"{gold:.15g}"]
    return [str(gold)]


def _question(prompt: Prompt | None) -> tuple[str, str]:
    """What was asked last, and the beginning of the reply if the prompt has one."""
    if isinstance(prompt, str):
        return prompt, prompt.rstrip()[-len("<think>") :]
    messages = as_messages(prompt or [], "user")
    asked = [text_of(message) for message in messages if message["role"] == "user"]
    is_begun = bool(messages) and messages[-1]["role"] == "assistant"
    return asked[-1] if asked else "", text_of(messages[-1]) if is_begun else ""


@functools.lru_cache(maxsize=1024)  # a group shares its gold answer
def _read_gold(text: str) -> str:
    final = final_answer(text, in_words=not re.search(r"\d", text))
    is_solution = count_words(text) > 2 and re.search(r"[=$\n]|[.:](?:\s|$)|\bis\b", text.strip())
    answer = final.text or text
    if final.place != "whole" and (answer != text or is_solution) and re.search(r"[\d$\\]", answer):
        ends_in_formula = any(not re.search(r"\d", answer[f.end() :]) for f in list(formulas(answer))[-1:])
        answer = (None if ends_in_formula else _number(final)) or _formula(final) or answer
    return re.sub(r"^[^A-Za-z<>!,;]*=(?=[^A-Za-z]*$)", "", trim(answer)).strip()  # of 3 + 4 = 7, the result


def _is_right(reply: str, gold: str, question: str) -> bool:
    final = final_answer(reply, in_words=choices.is_words(plain(gold)))
    if (verdict := choices.compare(final, gold)) is not None:
        return verdict
    answer = _number(final) if gold_number(gold) else None
    answer = answer if answer is not None else _formula(final)
    return bool(answer) and is_right_quantity(choices.without_letter(answer), gold, question)


def _number(final: Final) -> str | None:
    """The last number of a text that marks no answer. None if that is part of a formula."""
    if final.place != "end" and (final.place == "start" or count_words(plain(final.text)) < 2):
        return None
    text = plain(final.text) if final.place == "whole" else final.text
    for formula in list(formulas(text))[-1:]:
        before, after = text[: formula.start()], text[formula.end() :]
        if re.search(r"(?<![\^_\d])(?<![\^_]\{)\d", formula[0]) and not re.search(r"\d", after):
            is_listed = re.search(r"(?:[$)\d],? (?:or|and)|[$)],) $", before[-8:]) and "=" not in formula[0]
            percent = re.match(r" ?(?:%|percent|pct)", after)
            return None if is_listed or before.endswith("$ or ") else formula[0] + "\\%" * bool(percent)
    return last_numeral(text) or ""


def _formula(final: Final) -> str:
    if final.place == "whole":
        return final.text
    found = [expression for _, expression in expressions(final.text)]
    if final.place == "start" and len(found) > 1:
        if re.search(r"\b(?:or|maybe|perhaps)\b", final.text):
            return ", ".join(found)
        if not re.search(r"=|\b(?:is|equals|makes)\b", final.text):
            return found[0]
    telling = [expression for expression in found if re.search(r"[\d$\\=+]", expression)] or found
    return telling[-1] if telling else ""
