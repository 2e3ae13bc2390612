"""Find the part of a text that is its answer. Everything here takes linear time."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_TEXT = re.compile(r"\\(?:text(?:bf|rm|it|normal)?|mbox|math(?:rm|bf))\s*\{([^{}]*)\}")
_WORD = re.compile(r"(?<![\\{A-Za-z])(?!sqrt|sin|cos|tan|log|exp)[A-Za-z]{3,}")
_NUMBER_THEN_PROSE = re.compile(r"(\S*\d%?)[.,;:!]?\s+(?=[(\"]?[A-Za-z]+\b)")
_FORMULA = re.compile(r"\$([^$]{1,500})\$|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]", re.DOTALL)


def marked_answer(text: str) -> str | None:
    """What the last \\boxed{} holds, or else what follows the last ####."""
    boxed = _last_box(text)
    return _after_hashes(text) if boxed is None else boxed


def last_formula(text: str) -> str | None:
    """The last stretch of LaTeX mathematics, unless a number comes after it."""
    formulas = list(_FORMULA.finditer(text))
    if not formulas or re.search(r"\d", text[formulas[-1].end() :]):
        return None
    return next(filter(None, formulas[-1].groups()))


def count_words(text: str) -> int:
    """Words of prose, as opposed to variables and LaTeX commands."""
    return len(_WORD.findall(text))


def trim(answer: str) -> str:
    """Without the emphasis, dollar signs and full stop around it."""
    answer = answer.strip().rstrip(".").strip("*` ").rstrip(".")
    if answer.startswith(("\\(", "\\[")) and answer.endswith(("\\)", "\\]")):
        return answer[2:-2].strip()
    return answer.strip("$ ")


def plain(answer: str) -> str:
    """Trimmed, with the text of \\text{} and its kin laid bare."""
    return trim(" ".join(_TEXT.sub(r" \1", answer).split()))


def _last_box(text: str) -> str | None:
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if content := text[box.end() : brace.start()].strip():
                    return content
                break  # an empty box only echoes the instructions
        end = box.start()
    return None


def _after_hashes(text: str) -> str | None:
    _, marker, tail = text.rpartition("####")
    line, _, rest = tail.strip().partition("\n")
    if not marker or not line:
        return None
    # Markdown headings start with #### too: "#### Step 2", "#### 2. Add the parts".
    if rest and re.match(r"\d+[.)] +\**[A-Za-z]", line):
        return None
    if (lead := _NUMBER_THEN_PROSE.match(line)) and count_words(line) > 1:
        return lead[1]
    return None if rest and count_words(line) > 0 and not re.match(r"[-$]*\d", line) else line
