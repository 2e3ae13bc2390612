"""Whether a number or a formula is the gold one. math-verify decides, except where a policy could use it."""

import functools
import re

from fastrl.rewards.numerals import Number, only_number
from fastrl.rewards.prose import count_words, formulas, plain, trim
from fastrl.rewards.symbolic import MAX_CHARACTERS, equivalent

_LAYOUT = re.compile(r"\\(?:begin|end)\{(?:align|equation|gather)[a-z*]*\}|&(?= ?=)|\\displaystyle")
_ARITHMETIC = re.compile(
    r"[\d)}\]|!] ?(?:[-+*\u2212\u00d7÷·]|\\(?:times|cdot|div|ast)(?![a-z]))|\d ?\(|\) ?[\d(]"
)
# What math-verify would work out in the policy's place.
_OPERATOR = re.compile(
    r"\\(?:i+nt|sum|prod|lim|partial|[bp]?mod)(?![a-z])|\b(?:det|gcd|lcm|max|min) ?(?:[({}]|\\left|\\begin)"
    r"|\{vmatrix\}|\\[dt]?frac ?\{ ?(?:d|\\[a-z]+\{d\})[^{}]*\} ?\{ ?(?:d|\\[a-z]+\{d\}) ?[a-z\\]"
)
_SEPARATOR = re.compile(r"(?:,(?!\d)|;| or | and |\\lor|\\vee|(?<=\d) (?=[a-z] ?=\s?-?\d+$))(?![^(]*\))")
_REWRITE = re.compile(
    r"\b(?:simplif|expand|factor|comput|evaluat|calculat|reduc|rationali[sz])", re.IGNORECASE
)
_UNIT = re.compile(
    r"(?<=[\d})a-z])(?:\\?[ ,;]){0,3}\\(?:text[a-z]*|mbox|mathrm)"
    r"\{(?! ?(?:and|or|[ie]) ?\})[A-Za-z ./]++\}(?:\^\{?[23]\}?)?"
    r"(?= ?(?:$|[,;)]|\\text\{ ?(?:and|or)))"
)
_CHANGES_THE_VALUE = re.compile(
    r"\\(?:text[a-z]*|mbox)\{[^{}]*?(?:\d|\b(?:not|or \w|hundred|thousand|[mb]illion))"
)


def is_right_quantity(answer: str, gold: str, question: str) -> bool:
    answer = trim(_LAYOUT.sub("", answer))
    if len(answer) > MAX_CHARACTERS:
        return False
    if _spelling(answer) == _spelling(gold):
        return True
    if _repeats(answer, gold, question):
        return False
    number = gold_number(gold)
    return _is_number(answer, number, gold, question) if number else _is_formula(answer, gold)


def gold_number(gold: str) -> Number | None:
    # 3,5 is a list of two in the gold answers of every common data set.
    return None if re.fullmatch(r"\d+,\d\d?", gold) else only_number(plain(gold))


def _is_number(answer: str, gold: Number, written: str, question: str) -> bool:
    parts = _SEPARATOR.split(plain(answer))
    if len(parts) > 1 and not only_number(plain(answer)):  # "1/2 or 0.5" is one answer, and "3 or 4" is none
        return all(_is_number(part, gold, written, question) for part in dict.fromkeys(parts))
    exact, *rounded = re.split(r"\\approx|≈", answer)
    wants_rounded = rounded and not (re.search(r"/|frac", written) and re.search(r"\d", exact))
    answer = _result(rounded[-1] if wants_rounded else exact)
    answer = re.sub(r"(?<=\d)[mgsh]$", "", answer)  # where a number is wanted, 18m is in metres
    bare, is_whole = plain(answer), gold.value.denominator == 1
    number = only_number(bare)
    if is_whole and (number is None or re.search("/|frac", bare)):
        numerals = set(re.findall(r"\d+", bare))
        if numerals and numerals <= set(re.findall(r"\d+", question)):  # nothing was worked out
            return False
    if number is not None:
        return gold.matches(number)
    is_rounded = re.fullmatch(r"-?\d*\.\d{5,}", written)  # and so may stand for 1 + sqrt(2)
    if _ARITHMETIC.search(bare) and not is_rounded:
        return False
    if re.fullmatch(r"[-\d.,/ ]*", bare) or count_words(bare) > 1 or not re.search(r"\d|\\", bare):
        return False
    top, bottom = gold.value.as_integer_ratio()
    is_decimal = re.fullmatch(r"-?\d*\.\d+", written)  # so that math-verify compares to six places
    return _is_formula(
        answer, written if is_decimal else str(top) if is_whole else f"\\frac{{{top}}}{{{bottom}}}"
    )


def _is_formula(answer: str, gold: str) -> bool:
    if _CHANGES_THE_VALUE.search(answer):  # math-verify drops a last \text{...} as a unit, whatever it says
        return False
    if _OPERATOR.search(_result(answer)) and not _OPERATOR.search(gold):
        return False
    return equivalent(_without_units(gold), _without_units(answer))


def _result(working: str) -> str:
    """What follows the last equals sign that is not within braces, as that of a sum's index is."""
    return re.split(r"(?<![<>!])=(?![^{}]*\})", working)[-1]


def _without_units(formula: str) -> str:
    """math-verify would cut from the first unit to the end, and so read "2 cm, 3 cm" as 2."""
    return re.sub(r"\\(?:mathrm|text)\{([ie])\}", r" \1", _UNIT.sub("", formula)).strip()


def _repeats(answer: str, gold: str, question: str) -> bool:
    """Whether the answer is the very formula that the question wants in another form."""
    if not _REWRITE.search(question) or sorted(_spelling(answer)) == sorted(_spelling(gold)):
        return False
    asked = [formula[0] for formula in formulas(question)] or re.split(r"[A-Za-z]{3,}:?|\?", question)
    is_numeral = re.fullmatch(r"-?[\d.,]+", plain(answer))
    return not is_numeral and _spelling(answer) in map(_spelling, asked)


@functools.lru_cache(maxsize=256)
def _spelling(formula: str) -> str:
    bare = re.sub(r"\\[dt]?frac\{(\w+)\}\{(\w+)\}", r"\1/\2", plain(formula)).replace(", ", ";")
    return re.sub(r"\\(?:left|right)|(?<!\d) | (?!\d)", "", bare)
