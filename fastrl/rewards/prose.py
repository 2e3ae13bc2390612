"""Tell mathematics from the prose around it. Everything here takes linear time."""

import functools
import re
from collections.abc import Iterator

_TEXT = re.compile(r"\\(?:text(?:bf|rm|it|normal)?|mbox|math(?:rm|bf))\s*\{([^{}]*)\}")
_FORMULA = re.compile(
    r"\$\$(?:[^$]|\$(?!\$)){1,1000}+\$\$"
    r"|(?<![\\\d])\$(?:\\.|[^$\\\n]){1,500}+\$(?!\d)"  # before a digit, it is a price's sign
    r"|(?<!\\)\\\((?:[^\\]|\\[^()]){1,500}+\\\)"
    r"|(?<!\\)\\\[(?:[^\\]|\\[^\[\]]){1,1000}+\\\]"
)
_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")
_COMMAND = re.compile(
    r"\\(?:text[a-z]*|mbox|math[a-z]*|begin|end|operatorname)\s*(?:\{[^{}]*\})+|\\[A-Za-z]+"
)
_MATH_WORDS = "and|or|sqrt|sin|cos|tan|log|exp|abc|xyz|percent(?:age)?|pct|hundred|thousand|[mb]illion"
_SHORT_WORDS = "(?i:is|as|in|so|if|to|of|it|we|on|at|be|no|an|my|do)"
_WORD = re.compile(
    rf"(?<![\w^])(?!(?:{_MATH_WORDS})\b)(?:[^\W\d_]{{3,}}+(?!_)|{_SHORT_WORDS}\b)(?:['\u2019][a-z]+)?"
)
_SENTENCE_END = r"(?<!^[A-E])[.?](?=[\s*\"]|$)|(?<!\b[a-z])(?<![)\\])!(?=\s|$)|\n|<\||, ?\"\w+\":|\"\s?\}"
_REASON = (
    r"\b(?:because|since|as|when|where|if|(?<=, )(?:it|the|there|this|with))\b|(?<=[\d%*\1]) \((?![^()]*,)"
)
_AFTERTHOUGHT = r"(?<=[\d\1])(?:, (?:which|so|but)\b| [-\u2013\u2014] (?=[A-Za-z]{3}))"
_CLAUSE_END = re.compile(f"{_SENTENCE_END}|{_REASON}|{_AFTERTHOUGHT}")
_BREAK = re.compile(f"{_WORD.pattern}|{_SENTENCE_END}|:(?=[\\s*])|(?<=\1) +(?=\1)")
_EDGE = re.compile(r"""(?:[\s,;:*`"]|\b(?:and|or)\b)*+""")
_EDGE_BACKWARDS = re.compile(r"""(?:[\s,;:*`"(]|\b(?:dna|ro)\b|(?<=\s)[aI]\b(?=\s*,))*+""")


def count_words(text: str) -> int:
    """Words of prose, as opposed to variables, functions and LaTeX commands."""
    return len(_WORD.findall(_COMMAND.sub(" ", text)))


def formulas(text: str) -> Iterator[re.Match[str]]:
    """Each stretch between LaTeX's delimiters. Prose between two dollar signs is none."""
    position = 0
    while found := _FORMULA.search(text, position):
        is_prose = found[0][0] == "$" != found[0][1] and count_words(found[0]) > (" " not in found[0])
        position = found.end() - is_prose
        if not is_prose:
            yield found


def first_clause(text: str) -> str:
    """Up to the end of the sentence, or to a reason or a remark in it."""
    end = _CLAUSE_END.search(_masked(text))
    return text[: end.start()] if end else text


def expressions(text: str) -> list[tuple[int, str]]:
    """The mathematics between the words, with where it starts. "2, 3 and 5" is one expression."""
    mask, found, start = _masked(text), [], 0
    for gap in [*_BREAK.finditer(mask), None]:
        end = gap.start() if gap else len(text)
        if re.search(r"[\d\1\2=+π√]|\b[a-z] ?[-/^] ?[a-z]\b|^\W*[A-Za-z]{1,3}\W*$", piece := mask[start:end]):
            left, right = _length(_EDGE, piece), _length(_EDGE_BACKWARDS, piece[::-1])
            if expression := text[start + left : end - right]:
                found.append((start + left, expression))
        start = gap.end() if gap else end
    return found


def trim(answer: str) -> str:
    """Without LaTeX's delimiters, and the emphasis and full stop around it."""
    answer = _DELIMITER.sub(" ", answer.replace("-$", "-")).strip().rstrip(".").strip("*` ").rstrip(".")
    return " ".join(answer.split())


@functools.lru_cache(maxsize=256)  # a group shares its gold answer, and often its answers
def plain(answer: str) -> str:
    """Trimmed, with the text of \\text{} and its kin laid bare, and LaTeX's spaces as spaces."""
    return trim(re.sub(r"(?<!\\)\\(?:[ ,;:]|q?quad)|~", " ", _TEXT.sub(r" \1 ", answer)))


def _masked(text: str) -> str:
    """The same length, with \\1 in place of each delimited formula and \\2 in place of each command."""
    pieces, position = [], 0
    for formula in formulas(text):
        pieces += [text[position : formula.start()], "\1" * len(formula[0])]
        position = formula.end()
    return _COMMAND.sub(lambda command: "\2" * len(command[0]), "".join(pieces) + text[position:])


def _length(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0
