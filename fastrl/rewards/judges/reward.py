"""A reward model, or any reward function, as the judge."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from fastrl.rewards.answers import as_messages
from fastrl.rewards.arguments import Log, TrainerState, select
from fastrl.rewards.judges.base import Hangs, Pair, name_of
from fastrl.rewards.scoring import RewardError, _as_float, checked_timeout
from fastrl.user_code.calling import Caller, Outcome, TimedOut
from fastrl.user_code.outages import retrying


class RewardJudge:
    """The answer with the higher reward wins; with `bradley_terry`, by sigmoid(reward of a - reward of b).

    That is the default for a `RewardModel`, whose log-odds are then the rewards. One call of the reward
    function has `timeout` seconds.
    """

    def __init__(
        self,
        reward: Callable[..., Any],
        bradley_terry: bool | None = None,
        source: str | None = None,
        timeout: float | None = None,
    ) -> None:
        model: Any = reward if hasattr(reward, "log_odds") else None
        self.bradley_terry = model is not None if bradley_terry is None else bradley_terry
        self.reward = model.log_odds if model and self.bradley_terry else reward
        name = f"{model.name}#{model.label}" if model else getattr(reward, "source", None) or name_of(reward)
        self.source = source or f"{'model' if self.bradley_terry else 'reward'}:{name}"
        self.timeout = checked_timeout(timeout)
        self._caller = Caller("fastrl-judge")
        self._hangs = Hangs(self.reward, self.source)

    def compare(self, pairs: Sequence[Pair]) -> list[float | None]:
        rewards = self._rewards(pairs) if pairs else []
        return [
            None if a is None or b is None else self._preference(a - b)
            for a, b in zip(rewards[::2], rewards[1::2], strict=True)
        ]

    def _preference(self, gap: float) -> float:
        return (1 + (math.tanh(gap / 2) if self.bradley_terry else (gap > 0) - (gap < 0))) / 2

    def _rewards(self, pairs: Sequence[Pair]) -> list[float | None]:
        """Of the first pair's a and b, then the second's, and so on."""
        result, error = outcome = retrying(lambda: self._ask(pairs))
        if len(pairs) > 1 and self._hangs.is_one(outcome):
            return [reward for pair in pairs for reward in self._rewards([pair])]
        self._hangs.asked += len(pairs)
        if self._hangs.skips(outcome, pairs[0]):
            return [None, None]
        if error is not None:
            fault = str(error) if isinstance(error, TimedOut) else f"raised {type(error).__name__}: {error}"
            raise RewardError(f"judge {self.source} {fault}") from error
        values = result.tolist() if hasattr(result, "tolist") else result
        if isinstance(values, list | tuple) and len(values) == 2 * len(pairs):
            rewards = [None if value is None else _as_float(value) for value in values]
            if all(reward is None or math.isfinite(reward) for reward in rewards):
                return rewards
        raise RewardError(f"judge {self.source} returned {result!r:.80}, not {2 * len(pairs)} finite rewards")

    def _ask(self, pairs: Sequence[Pair]) -> Outcome:
        arguments, lacking = select(self.reward, _arguments(pairs))
        if lacking:
            raise RewardError(f"judge {self.source} needs {lacking[0]!r}, which these pairs do not have")
        what = f"judge {self.source}"
        return self._caller.start(what, self.reward, kwargs=arguments, seconds=self.timeout).wait()


def _arguments(pairs: Sequence[Pair]) -> dict[str, Any]:
    sides = [(pair, answer) for pair in pairs for answer in (pair.a, pair.b)]
    names, log = {name for pair in pairs for name in pair.columns}, Log()
    return {name: [pair.columns.get(name) for pair, _ in sides] for name in names} | {
        "prompts": [copy.deepcopy(pair.prompt) for pair, _ in sides],
        "completions": [
            copy.deepcopy(answer if isinstance(pair.prompt, str) else as_messages(answer, "assistant"))
            for pair, answer in sides
        ],
        "trainer_state": TrainerState(0, 0),
        "log_extra": log.extra,
        "log_metric": log.metric,
    }
