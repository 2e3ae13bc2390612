"""Answers that are names and not quantities: the letter of a choice, or plain words."""

import functools
import re

from fastrl.rewards.extraction import Final
from fastrl.rewards.numerals import only_number
from fastrl.rewards.prose import count_words, plain

_LETTER = r"\**\(? ?(?<![\w'\\])[A-J](?![\w']) ?\)?\**"
_LETTERS = rf"{_LETTER}(?:(?:[ ,/&]++|(?:and|or) ){{1,3}}{_LETTER}){{0,10}}"
_LEADING = re.compile(
    rf"(?i:(?:option|choice) )?({_LETTERS})"
    r"(?:$|[.:,] |(?<=[)*]) ?(?=[^\s+*/^=])| (?=[A-Za-z][a-z]|[-(]\W?[A-Za-z]{2}))"
)
_CLOSING = re.compile(
    rf"(?<![-+*/^=])(?<!not ){_LETTERS}(?: is (?:the )?(?:correct|right|best)(?: answer| choice)?)?$"
)
_VERDICTS = {"yes", "no", "true", "false"}
_FILLERS = {"a", "an", "the", "clearly", "definitely", "obviously", "probably"}
_FORMULA = re.compile(r"[abc]{2,3}|[xyz]{2,3}|[kmn]{2}|[pqr]{2,3}|inf")
_TOKEN = re.compile(r"(?<!\w)-(?=\w)|\d+(?:\.\d+)?|[^\W\d_]+|[+^/=<>#√\\]")


def compare(final: Final, gold: str) -> bool | None:
    """Whether the answer is the gold letter or label, or None if the gold answer is a quantity."""
    bare = plain(gold)
    if only_number(bare):
        return None
    if re.fullmatch(r"\(? ?[A-Ja-e] ?\)?", bare):
        letters = _letters(final)
        is_formula = not letters and final.place == "whole" and re.search(r"[\\=]", plain(final.text))
        return None if is_formula else letters == {bare.strip("( )").upper()}
    if re.fullmatch(_LETTERS, bare) or (re.fullmatch("A?B?C?D?E?", bare) and len(_letters(final)) > 1):
        return " or " not in final.text and _letters(final) == set(re.findall("[A-J]", bare))
    return _says(final, _words(bare)) if is_words(bare) else None


def without_letter(answer: str) -> str:
    """The value in "(B) 42"."""
    return re.sub(r"^\s*(?:\\text[a-z]*\{ ?\(?[A-E]\) ?\}|\(?[A-E][.)])(?:\\?\s|~)*+(?=[-$\d\\])", "", answer)


def _letters(final: Final) -> set[str]:
    text = plain(final.text)
    if re.fullmatch(r"\(? ?[a-j] ?\)?", text):
        return {text.strip("( )").upper()}
    # A reply that goes through the options has not chosen its first one.
    is_list = len(re.findall(r"(?:^|\s)\(?[A-J][.)]\s", final.text + " ")) > 1 and final.place != "start"
    leading = None if is_list else _LEADING.match(text)
    if leading and final.place == "end" and not re.match(r"\W*[A-J](?:[.):]|\**$)", text):
        leading = None  # "A good guess is ..."
    closing = _CLOSING.search(text[-80:]) if final.place == "end" else None
    if is_list and re.search(r"\n\W*[A-J]\W*$", final.text):
        closing = None
    return set(re.findall("[A-J]", closing[0] if closing else leading[1] if leading else ""))


@functools.lru_cache(maxsize=256)
def is_words(gold: str) -> bool:
    """Words never go to sympy, where they are products of letters and "no" equals "on"."""
    if (
        not _words(gold)
        or re.search(r"[\\^_=+*/<>{}\[\]|]|\d[a-z]|^-", gold)
        or _FORMULA.fullmatch(gold)
        or only_number(gold)
    ):
        return False
    has_time = re.search(r"\d ?[ap]\.?m\b", gold, re.IGNORECASE) is not None
    return has_time or count_words(gold) > 0 or re.fullmatch(r"\(?[^\W\d]{2,}\)?", gold) is not None


def _words(text: str) -> list[str]:
    return _TOKEN.findall(re.sub(r"\b([ap])\.m\b", r"\1m", plain(text).casefold()))


def _says(final: Final, wanted: list[str]) -> bool:
    """Only one place counts, or listing every label would always score."""
    words = _words(final.text)
    lead, tail = words[: -len(wanted)], words[-len(wanted) :]
    if final.place != "end" or not lead:
        return tail == wanted and {*lead} <= _FILLERS
    if re.match(r"\W*\w+\**[,.]", final.text) and _VERDICTS.intersection(words) == {words[0]}:
        return words[:1] == wanted  # "Yes, it is."
    # "t" is the end of "isn't", and a comma before the last label makes it one of a list.
    is_listed = re.search(rf"\w, \w+,(?: and)? {re.escape(wanted[0])}\W*$", final.text[-200:], re.IGNORECASE)
    return tail == wanted and lead[-1] not in ("not", "or", "and", "t", "-", "/") and not is_listed
