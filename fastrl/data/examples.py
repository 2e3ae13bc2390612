"""What supervised and preference data become, with an account of every row that is not used as it stands."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fastrl.rewards.answers import Answer
from fastrl.types import Prompt

LEFT_OUT = {
    "identical": "the answers are the same",
    "empty": "the prompt or an answer is empty",
    "too_long": "longer than --max-length or the model's context",
    "marked": "the file marks it as not to be learnt",
    "tie": "neither answer is better",
    "skipped": "the judge gave no label",
    "one_answer": "there is nothing to compare the answer with",
}
CHANGED = {
    "shortened": "too long, so the beginning was cut off",
    "fewer_answers": "an empty, repeated or over-long answer was taken from the ranking",
}


@dataclass(frozen=True)
class Example:
    source: str
    prompt: Prompt  # empty if the answers share no beginning
    answers: list[Answer]  # best first; a demonstration has one
    scores: list[float]  # only their order counts
    tools: Sequence[dict[str, Any]] = ()

    def pairs(self) -> list[tuple[int, int]]:
        """(better, worse)"""
        return [(i, j) for i, a in enumerate(self.scores) for j, b in enumerate(self.scores) if a > b]


@dataclass
class Examples:
    compared: bool  # preferences, not demonstrations
    trimmed: bool = False  # the format has lost the spaces around each cell
    running_text: bool = False  # the prompts are the shared beginnings of plain texts, and so no messages
    kept: list[Example] = field(default_factory=list)
    noted: dict[str, list[str]] = field(default_factory=dict)  # LEFT_OUT or CHANGED -> sources
    judges: Counter[str] = field(default_factory=Counter)  # of a file of labels: how many each gave
    columns: dict[str, list[str]] = field(default_factory=dict)  # those that were read, by their use

    def note(self, reason: str, source: str) -> None:
        self.noted.setdefault(reason, []).append(source)

    def add(self, example: Example, contents: Sequence[Any], lacking: str) -> bool:
        """Keeps what is usable. `contents` tell answers apart; one that is None has the fault `lacking`."""
        faults = [
            lacking if content is None else "identical" if content in contents[:index] else None
            for index, content in enumerate(contents)
        ]
        good = [index for index, fault in enumerate(faults) if not fault]
        answers, scores = [example.answers[i] for i in good], [example.scores[i] for i in good]
        if len(set(scores)) < 1 + self.compared:
            self.note(next(filter(None, faults), "tie" if len(good) > 1 else "one_answer"), example.source)
            return False
        if any(faults):
            self.note("fewer_answers", example.source)
        self.kept.append(replace(example, answers=answers, scores=scores))
        return True

    def rows(self, reason: str) -> list[str]:
        """In the file's order: the sources differ only in the number at their end."""
        rows = {*self.noted.get(reason, [])}
        if reason in CHANGED:  # a row that was changed, and left out after all, counts only as that
            rows.difference_update(*(self.noted.get(other, []) for other in LEFT_OUT))
        return sorted(rows, key=lambda source: (len(source), source))

    def report(self) -> dict[str, Any]:
        def listed(reasons: dict[str, str]) -> dict[str, Any]:
            rows = {reason: self.rows(reason) for reason in reasons}
            return {reason: {"count": len(found), "rows": found} for reason, found in rows.items()}

        return {"left_out": listed(LEFT_OUT), "changed": listed(CHANGED)}

    def describe(self) -> Iterator[str]:
        if self.running_text and self.kept:
            yield "no prompt column, so answers are read as whole texts; --prompt-column names one"
        if len(self.judges) > 1:
            counts = ", ".join(f"{count} by {judge!r:.80}" for judge, count in self.judges.most_common())
            yield f"the labels of {len(self.judges)} judges are used together: {counts}"
        for outcome, reasons in (("left out", LEFT_OUT), ("changed", CHANGED)):
            for reason, meaning in reasons.items():
                if rows := self.rows(reason):
                    where = rows[0] + (", and more" if len(rows) > 1 else "")
                    yield f"{len(rows)} {outcome}, {reason.replace('_', ' ')}: {meaning} ({where})"
