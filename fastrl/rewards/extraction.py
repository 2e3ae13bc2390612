"""Find the part of a reply that is its final answer. Everything here takes linear time."""

import re
from typing import Literal, NamedTuple

from fastrl.rewards.prose import count_words, expressions, first_clause, plain

MAX_ANSWERS = 64  # side by side

_THINK = r"(?:seed:)?(?:think|thinking|reasoning)"
_OPENS = re.compile(rf"<{_THINK}>|\[THINK\]|<\|channel\|?>(?:analysis|thought)|<\|begin_of_thought\|>")
_CLOSES = re.compile(
    rf"</{_THINK}>|\[/THINK\]|<\|channel\|>final<\|message\|>|assistantfinal|<channel\|>|<\|end_of_thought\|>"
)
_TAG = re.compile(r"<answer>((?:[^<]|<(?!/?answer>))*+)(?:</answer>)?", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_NUMBER_THEN_PROSE = re.compile(r"(\S*\d%?)[.,;:!]?\s+(?=[(\"]?[A-Za-z]+\b)")
_STATEMENT = re.compile(
    r"\b(?P<final>final[ _])?(?:answers?|correct (?:option|choice))\b[*\"]*+"
    r"(?:(?P<verb>(?: (?:to|for) [^.:\n]{1,80}?)?? (?:is|are|(?:would|will|must|should) be)\b)|(?= ?[:\n]))"
    r"[\s:*\"]*+(?:(?:therefore|thus|then|indeed|about|approximately|option|choice)\b[\s,:*]*+)?",
    re.IGNORECASE,
)
_TAKEN_BACK = re.compile(
    r"\b(?:wait|actually|oops|correction|no,|(?:my|made a) mistake"
    r"|(?:that|this|it|I)(?:'s| is| was) wrong)(?!\w)",
    re.IGNORECASE,
)
_DENIED = re.compile(r"(?:\bnot|n't) \$?-?\d(?:[.,/]?\d)*+\$?")
_MOVES_ON = re.compile(
    r"\b(?:no|not|wait|actually|but|instead|rather|so|thus|then|therefore|hence|gives?|get|which|answer)\b"
    r"|\.\s|\\(?:Rightarrow|implies|to|approx)\b|^\W*=",
    re.IGNORECASE,
)


class Final(NamedTuple):
    """The text that holds a reply's answer, and where in that text the answer stands."""

    text: str
    place: Literal["whole", "start", "end"]


class _Marked(NamedTuple):
    start: int
    end: int
    content: str


def final_answer(reply: str, *, in_words: bool = False) -> Final:
    """What is in the answer tags, the last boxes, what follows #### or "the answer is", or else the end.

    Only with `in_words` is a statement such as "the answer is correct" taken to give an answer.
    """
    text = after_reasoning(reply).replace('\\"', '"')
    tags = [_Marked(*tag.span(), tag[1].strip()) for tag in _TAG.finditer(text) if tag[1].strip()]
    is_tagged = bool(tags) and not _boxes(text[tags[-1].end :])
    if is_tagged:
        text = _side_by_side(text, tags[-MAX_ANSWERS:])

    if boxes := _boxes(text):
        later = text[boxes[-1].end :]
        restated = _stated(later, in_words, in_place_of_a_box=True)
        return restated or Final(_side_by_side(text, boxes), "whole")
    if (hashed := _after_hashes(text)) is not None:
        text, is_tagged = hashed, True
    text = _DENIED.sub("", text)
    if stated := _stated(text, in_words):
        return stated
    if not is_tagged or "\n" in text:
        return Final(text, "end")
    if not count_words(text):
        return Final(text, "whole")
    clause = first_clause(text)
    opens_with_it = count_words(clause) <= 2 if in_words else _opens_with_a_value(clause)
    return Final(clause, "start") if opens_with_it else Final(text, "end")


def after_reasoning(reply: str) -> str:
    """What follows the reasoning, which is nothing if the reply ends inside it."""
    said = _CLOSES.split(reply)[-1]
    opened = _OPENS.search(said)
    return said[: opened.start()] if opened else said


def opens_reasoning(text: str) -> bool:
    """Whether a text ends inside a block of reasoning."""
    return _OPENS.search(_CLOSES.split(text)[-1]) is not None


def marked_answer(text: str) -> str | None:
    """What the last \\boxed{} holds, or else what follows the last ####."""
    boxes = _boxes(text)
    return boxes[-1].content if boxes else _after_hashes(text)


def _boxes(text: str) -> list[_Marked]:
    """The last ones, in their order. An empty box only echoes the instructions."""
    found: list[_Marked] = []
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if content := text[box.end() : brace.start()].strip():
                    found.append(_Marked(box.start(), brace.end(), content))
                break
        end = box.start()
        if len(found) == MAX_ANSWERS:
            break
    return found[::-1]


def _side_by_side(text: str, marks: list[_Marked]) -> str:
    """The last mark's content, and that of those which stand beside it as parts of one answer."""
    first = len(marks) - 1
    while first and _only_separates(text[marks[first - 1].end : marks[first].start]):
        first -= 1
    parts = [mark.content for mark in marks[first:]]
    return ", ".join(parts) if len(set(parts)) > 1 else parts[0]


def _only_separates(gap: str) -> bool:
    if len(gap) > 100 or _MOVES_ON.search(bare := plain(gap + "|")):
        return False
    words = count_words(bare)
    return not words or (words <= 4 and re.search(r"\b(?:and|or)\b|[,;]", bare) is not None)


def _after_hashes(text: str) -> str | None:
    _, marker, tail = text.rpartition("####")
    line, _, rest = tail.strip().partition("\n")
    if not marker or not line:
        return None
    # Markdown headings start with #### too: "#### Step 2", "#### 2. Add the parts".
    if rest and re.match(r"\d+[.)] +\**[A-Za-z]", line):
        return None
    if (lead := _NUMBER_THEN_PROSE.match(line)) and count_words(line) > 1 and " or " not in line:
        return lead[1]
    return None if rest and count_words(line) > 0 and not re.match(r"[-$]*\d", line) else line


def _stated(text: str, in_words: bool, *, in_place_of_a_box: bool = False) -> Final | None:
    """The clause after the last "the answer is" or "Answer:" that does give an answer."""
    for cue in reversed(list(_STATEMENT.finditer(text))[-8:]):
        rest = text[cue.end() :]
        if _STATEMENT.match(rest.removeprefix("The ")) or ("\n" in cue[0] and re.match(r"\d+[.)] +\S", rest)):
            continue
        clause = first_clause(rest[:2000])
        after, has_value = rest[len(clause) :], _opens_with_a_value(clause)
        if in_place_of_a_box and not (
            has_value and (cue["final"] or _TAKEN_BACK.search(text, 0, cue.start()))
        ):
            continue
        if (doubt := _TAKEN_BACK.search(after)) and re.search(r"\d", after[doubt.end() :]):
            return None
        # A base model's reply often opens with "Answer:", and then works the problem out.
        is_working = not (cue["final"] or cue["verb"]) and (count_words(clause) > 2 or "=" in clause)
        if has_value and not (is_working and re.search(r"\d", after)):
            return Final(clause, "start")
        if in_words and 0 < count_words(clause) <= 6:
            return Final(clause, "start")
        if cue["final"] and re.search(r"[\d$\\]", clause):
            return Final(clause, "end")
    return None


def _opens_with_a_value(text: str) -> bool:
    found = expressions(text[:2000])
    return bool(found) and not count_words(text[: found[0][0]])
