"""Questions about invented people and firms, some of whose facts only a search can find."""

import functools
import itertools
import json
import random
import re
from typing import NamedTuple

from fastrl.demos.moves import final_part
from fastrl.envs.base import HELD_OUT_SEEDS, Info, Step, Transform, check_count
from fastrl.envs.chat_env import ChatEnv, Env
from fastrl.envs.transforms.tool_use import Tools
from fastrl.types import Message

PEOPLE, HELD_OUT, MOST_SHOTS = 1200, 300, 12
CALL_COST = 0.2
_SYLLABLES = ("ba", "del", "fen", "gor", "ka", "lin", "mar", "no", "pel", "ri", "sul", "tam", "vo", "zan")


class Job(NamedTuple):
    person: str
    firm: str
    city: str

    @property
    def facts(self) -> tuple[str, str]:
        return f"{self.person} works for {self.firm}.", f"{self.firm} is based in {self.city}."


class Question(NamedTuple):
    text: str
    searches: tuple[str, ...]  # a query for each fact that is missing


@functools.cache
def jobs() -> list[Job]:
    """No name occurs twice. The first are held out, and the last serve as examples."""
    parts = itertools.chain(*(itertools.product(_SYLLABLES, repeat=count) for count in (2, 3)))
    names = ["".join(part).title() + end for part in parts for end in ("", "s")]
    chosen = random.Random("two hops").sample(names, 3 * PEOPLE)
    return list(map(Job, chosen[::3], chosen[1::3], chosen[2::3]))


@functools.cache
def _search() -> object:
    from fastrl.envs.tools import Search

    return Search([fact for job in jobs() for fact in job.facts], k=2)


def question(job: Job, searches: int, draws: random.Random) -> Question:
    """It asks for the firm's city, and states all but the last `searches` of the facts that lead there."""
    first = 0 if searches == 2 else draws.randrange(2)
    subject = job.firm if first else f"the employer of {job.person}"
    stated = job.facts[first : 2 - searches]
    return Question(" ".join([*stated, f"Where is {subject} based?"]), job[2 - searches : 2])


def two_hop(shots: int = 3, search: bool = True) -> ChatEnv:
    """A question needs no search, one, or two in a row. A right answer earns 1, less 0.2 for each call.

    The conversation opens with `shots` solved examples. Held-out seeds ask about people of their own.
    """
    env = TwoHop(check_count("shots", shots, 0, MOST_SHOTS), search)
    tools = [Tools(_search(), max_calls=3), Thrift()] if search else []
    return functools.reduce(ChatEnv.append_transform, tools, ChatEnv(env))


class Thrift(Transform):
    """Only right answers pay for their calls. If failed searches cost too, a model learns never to search."""

    inline = True

    def on_end(self, chat: ChatEnv, step: Step) -> Step:
        return step.plus(-CALL_COST * step.info["metrics"]["tool_calls"]) if step.reward else step


class TwoHop(Env):
    inline = True

    def __init__(self, shots: int, search: bool) -> None:
        self._examples = [message for shot in range(shots) for message in _example(shot, search)]
        self._held_out = False

    def reset(self, seed: int | None = None) -> tuple[list[Message], Info]:
        if seed is not None:
            self._held_out = seed < HELD_OUT_SEEDS
        self.job = self.random.choice(jobs()[:HELD_OUT] if self._held_out else jobs()[HELD_OUT:-MOST_SHOTS])
        self.question = question(self.job, self.random.randrange(3), self.random)
        return [*self._examples, {"role": "user", "content": self.question.text}], {"success": False}

    def step(self, action: str) -> Step:
        """The last of the three names counts, however the reply is worded."""
        named = re.findall(rf"\b(?:{'|'.join(self.job)})\b", final_part(action), re.IGNORECASE)
        right = bool(named) and named[-1].title() == self.job.city and "<tool_call>" not in action
        return Step([], float(right), True, False, {"success": right})


@functools.cache
def _example(shot: int, search: bool) -> list[Message]:
    """They need one search, none and two, in turn. Without the tool, they all state their facts."""
    job = jobs()[-1 - shot]
    asked = question(job, (1, 0, 2)[shot % 3] * search, random.Random(shot))
    messages: list[Message] = [{"role": "user", "content": asked.text}]
    for query in asked.searches:
        call = {"name": "search", "arguments": {"query": query}}
        found = (fact for fact in job.facts if query in fact)
        messages += [
            {"role": "assistant", "content": f"<tool_call>{json.dumps(call)}</tool_call>"},
            {
                "role": "tool",
                "name": "search",
                "content": "\n".join(f"[{n}] {x}" for n, x in enumerate(found, 1)),
            },
        ]
    return [*messages, {"role": "assistant", "content": job.city}]
