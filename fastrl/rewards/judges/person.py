"""A person as the judge."""

import random
import secrets
import sys
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastrl.rewards.answers import Answer, as_messages, text_of
from fastrl.rewards.judges.base import Give, GradualJudge, Pair
from fastrl.rewards.judges.server import PageServer

_LEFT_WINS = {"left": 1.0, "right": 0.0, "tie": 0.5, "skip": None}


@dataclass(frozen=True)
class _Question:
    index: int
    swapped: bool  # b is on the left
    shown: dict[str, Any]


class PersonJudge(GradualJudge):
    """Shows pairs on a local page, whose address is printed, and waits. `Remembering` keeps the labels."""

    def __init__(self, source: str = "person") -> None:
        self.source = source
        self._server: PageServer | None = None
        self._one_batch = threading.Lock()
        self._changed = threading.Condition()  # guards all below
        self._waiting: deque[_Question] = deque()
        self._give: Give | None = None
        self._failure: Exception | None = None
        self._batch_size = self._given = 0

    @property
    def url(self) -> str:
        """The page is served from first use until `close`."""
        with self._changed:
            self._server = self._server or PageServer(self._state, self._answer, self._changed)
            return self._server.url

    def close(self) -> None:
        with self._changed:
            server, self._server = self._server, None
            self._failure = RuntimeError("the labelling page was closed with pairs still waiting")
            self._changed.notify_all()
        if server:
            server.close()

    def label(self, pairs: Sequence[Pair], give: Give) -> None:
        if not pairs:
            return
        with self._one_batch, self._changed:
            self._waiting = deque([_question(index, pair) for index, pair in enumerate(pairs)])
            self._give, self._failure, self._batch_size = give, None, len(pairs)
            try:
                print(f"{len(pairs)} to judge at {self.url}", file=sys.stderr, flush=True)
                self._changed.wait_for(lambda: self._failure or not self._waiting)
                if self._failure and self._waiting:
                    raise self._failure
            finally:
                self._waiting.clear()

    def _state(self) -> dict[str, Any]:
        return {
            "pair": self._waiting[0].shown if self._waiting else None,
            "done": self._batch_size - len(self._waiting),
            "total": self._batch_size,
            "given": self._given,
        }

    def _answer(self, message: Any) -> int:
        """The HTTP status. A choice counts only for the pair that its sender was looking at."""
        if not isinstance(message, dict) or message.get("choice") not in list(_LEFT_WINS):
            return 400
        if not self._waiting or not self._give or message.get("id") != self._waiting[0].shown["id"]:
            return 409
        question, probability = self._waiting[0], _LEFT_WINS[message["choice"]]
        if question.swapped and probability is not None:
            probability = 1 - probability
        self._changed.notify_all()
        try:
            self._give(question.index, probability, left="b" if question.swapped else "a")
        except Exception as error:  # a full disk, say: the run stops rather than take labels that it loses
            self._failure = error
            return 500
        self._waiting.popleft()
        self._given += 1
        return 200


def _question(index: int, pair: Pair) -> _Question:
    swapped = random.SystemRandom().random() < 0.5
    left, right = (pair.b, pair.a) if swapped else (pair.a, pair.b)
    parts = {"prompt": _shown(pair.prompt), "left": _shown(left), "right": _shown(right)}
    return _Question(index, swapped, {"id": secrets.token_hex(8), **parts})


def _shown(part: Answer) -> list[dict[str, str]]:
    return [{"role": str(message["role"]), "text": text_of(message)} for message in as_messages(part, "")]
