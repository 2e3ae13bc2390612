"""Mathematics with tools at hand."""

import hashlib
import json
import operator
import os
from collections.abc import Sequence
from typing import Any

from fastrl.demos.moves import final_part
from fastrl.envs.base import HELD_OUT_SEEDS, Info, Observation, Step, check_chance, check_count
from fastrl.envs.chat_env import ChatEnv
from fastrl.envs.dataset import Dataset
from fastrl.envs.transforms.tool_use import Tools
from fastrl.rewards.numerals import last_number
from fastrl.types import Message, Problem

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}


def math_tools(
    data: str | os.PathLike[str] | None = None,
    digits: int = 3,
    operations: str = "+-*",
    tools: str | Sequence[Any] = "calculator",
    max_calls: int = 3,
    tool_rate: float = 1.0,
    prompt_column: str | None = None,
    answer_column: str | None = None,
) -> ChatEnv:
    """Questions from a data set, or else one of `operations` on two numbers of `digits` digits.

    Held-out seeds draw from a quarter of the pairs of numbers, and all other seeds from the rest.
    The scripted player uses the calculator with probability `tool_rate`, and otherwise only estimates.
    """
    env = Math(
        digits, operations, tool_rate, data=data, prompt_column=prompt_column, answer_column=answer_column
    )
    tools = tools if isinstance(tools, list | tuple) else [tools]
    return env.append_transform(Tools(*tools, max_calls=max_calls)) if tools else ChatEnv(env)


class Math(Dataset):
    def __init__(self, digits: int, operations: str, tool_rate: float, **data: Any) -> None:
        super().__init__(**data)
        self.digits = check_count("digits", digits, most=100)
        if not isinstance(operations, str) or not operations or set(operations) - set(_OPERATIONS):
            raise ValueError(f'operations must be some of "+-*/", not {operations!r}')
        self.operations = operations
        self.tool_rate = check_chance("tool_rate", tool_rate)
        self.inline = not self.problems  # a data set's formulas go to another process
        self._generated: Problem | None = None
        self._held_out = False

    def reset(self, seed: int | None = None, problem: Problem | None = None) -> tuple[Observation, Info]:
        if seed is not None:
            self._held_out = seed < HELD_OUT_SEEDS
        return super().reset(seed, problem)

    def step(self, action: str) -> Step:
        if self.problem is not self._generated:
            return super().step(action)
        number = last_number(final_part(action))  # never the symbolic check, which waits
        right = number is not None and number.value == self.problem.columns["answer"]
        return Step([], float(right), True, False, {"success": right})

    def demonstrate(self, messages: Sequence[Message] = ()) -> str:
        if self.problem is not self._generated:
            return super().demonstrate()
        if messages and messages[-1]["role"] == "tool":
            return messages[-1]["content"]
        if self.random.random() < self.tool_rate:
            call = {"name": "calculator", "arguments": {"expression": self.problem.source}}
            return f"<tool_call>{json.dumps(call)}</tool_call>"
        answer = self.problem.columns["answer"]
        spread = max(5, abs(answer) // 10)
        return str(answer + self.random.randint(-spread, spread))

    def _draw(self) -> Problem:
        if self.problems:
            return super()._draw()
        a, b = self._operands()
        sign = self.random.choice(self.operations)
        if sign == "/":
            a *= b  # so that it comes out even
        text = f"{a} {sign} {b}"
        self._generated = Problem(f"What is {text}?", {"answer": _OPERATIONS[sign](a, b)}, text)
        return self._generated

    def _operands(self) -> list[int]:
        """A pair and its mirror image are on the same side of the split."""
        while True:
            pair = [self.random.randrange(10 ** (self.digits - 1), 10**self.digits) for _ in range(2)]
            reserved = hashlib.sha256(str(sorted(pair)).encode()).digest()[0] % 4 == 0
            if reserved == self._held_out:
                return pair
