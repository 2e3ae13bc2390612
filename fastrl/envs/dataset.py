"""One question from a data set, one answer."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastrl.data.inline import Data, as_data
from fastrl.data.problems import read_problems
from fastrl.envs.base import Info, Observation, Step
from fastrl.envs.chat_env import Env
from fastrl.rewards.loading import load_reward
from fastrl.rewards.scoring import Scorer
from fastrl.types import Problem

_LOADING = threading.Lock()  # hundreds of episodes start at once; one of them reads the file


class Dataset(Env):
    """Asks the `problem` that reset() is given, or else a row of `data` drawn by the seed.

    `reward` is "math", or a reward function in TRL's convention or its import path.
    """

    def __init__(
        self,
        data: Data | None = None,
        reward: str | Callable[..., Any] = "math",
        prompt_column: str | None = None,
        answer_column: str | None = None,
    ) -> None:
        self.problems: list[Problem] = []
        self.verified = reward == "math"
        with _LOADING:
            self.scorer = _scorer(reward)
            if data is not None:
                data = as_data(data)
                path = Path(data).absolute()
                version = (path, path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None
                self.problems = _read(data, version, prompt_column, answer_column)

    def reset(self, seed: int | None = None, problem: Problem | None = None) -> tuple[Observation, Info]:
        self.problem = problem or self._draw()
        if self.verified and "answer" not in self.problem.columns:
            raise ValueError(f"{self.problem.source or 'the problem'} has no answer to check against")
        return self.problem.prompt, {"success": False} if self.verified else {}

    def step(self, action: str) -> Step:
        scores = self.scorer.score([self.problem], [str(action)], [list(getattr(action, "token_ids", ()))])
        verdict = {"success": scores.total[0] == 1} if self.verified else {}
        return Step([], scores.total[0], True, False, {**verdict, "metrics": scores.metrics})

    def demonstrate(self) -> str:
        answer = self.problem.columns.get("answer")
        if answer is None:
            raise ValueError(f"{self.problem.source or 'the problem'} has no answer to demonstrate")
        return str(answer[0] if isinstance(answer, list | tuple) else answer)

    def _draw(self) -> Problem:
        if not self.problems:
            raise ValueError("this environment needs data: the option data=FILE, or --data when training")
        return self.random.choice(self.problems)


@functools.lru_cache(maxsize=4)
def _read(data: str, version: object, prompt_column: str | None, answer_column: str | None) -> list[Problem]:
    return read_problems(data, prompt_column=prompt_column, answer_column=answer_column)


@functools.lru_cache(maxsize=16)
def _scorer(reward: str | Callable[..., Any]) -> Scorer:
    return Scorer([load_reward(reward) if isinstance(reward, str) else reward])
