"""Transforms that add to the reward."""

import functools
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastrl.envs.base import Step, Transform
from fastrl.envs.calls import accepts, as_reward, asked
from fastrl.envs.chat_env import ChatEnv
from fastrl.types import Action, Trajectory, Turn

# Reference models run on one thread: every thread that calls torch would start a pool of its own.
_REFERENCE_THREAD = ThreadPoolExecutor(1, thread_name_prefix="fastrl-reference")
_LOADING = threading.Lock()


class Reward(Transform):
    """Adds `weight * function(messages)` on every turn, or `at_end` only. The messages end with the action.

    A function with a parameter named `problem` or `info` gets that too. It returns None to add nothing.
    """

    def __init__(self, function: Callable[..., Any], *, at_end: bool = False, weight: float = 1.0) -> None:
        if not callable(function):
            raise TypeError(f"a reward must be a function of the messages, not {function!r:.80}")
        self.function, self.at_end, self.weight = function, at_end, _finite("weight", weight)
        self._wanted = [name for name in ("problem", "info") if accepts(function, name)]

    def on_step(self, chat: ChatEnv, action: str, step: Step) -> Step:
        return step if self.at_end else self._paid(chat, step)

    def on_end(self, chat: ChatEnv, step: Step) -> Step:
        return self._paid(chat, step) if self.at_end else step

    def _paid(self, chat: ChatEnv, step: Step) -> Step:
        offered = {"problem": chat.problem or getattr(chat.env, "problem", None), "info": step.info}
        messages = [dict(message) for message in chat.messages]
        result = asked(self.function, messages, **{name: offered[name] for name in self._wanted})
        reward = as_reward(result, getattr(self.function, "__name__", "the reward function"))
        return step if reward is None else step._replace(reward=(step.reward or 0.0) + self.weight * reward)


class KLPenalty(Transform):
    """Takes `coef * sum(logp - reference logp)` over the action's tokens from each turn's reward.

    `reference` is a transformers model with the policy's vocabulary, or its name or folder. `temperature`
    must be the sampler's. An action typed by hand has no tokens, and so costs nothing.

    Each turn costs one pass of the reference over the whole context, and is logged as `reference_kl`.
    """

    def __init__(self, reference: Any, coef: float = 0.05, temperature: float = 1.0) -> None:
        self.coef, self.temperature = _finite("coef", coef), _finite("temperature", temperature)
        if coef < 0 or temperature <= 0:
            raise ValueError(f"coef must be at least 0 and temperature above 0, not {coef} and {temperature}")
        with _LOADING:
            self.model = (
                _load(os.fspath(reference)) if isinstance(reference, str | os.PathLike) else reference
            )
        self._total = 0.0

    def on_reset(self, chat: ChatEnv) -> None:
        self._total = 0.0

    def on_step(self, chat: ChatEnv, action: str, step: Step) -> Step:
        kl = 0.0
        if isinstance(action, Action) and action.token_ids:
            if len(action.logprobs) != len(action.token_ids) or not action.context_ids:
                raise ValueError("a KL penalty needs the action's context_ids, and a log-prob for each token")
            kl = sum(action.logprobs) - _REFERENCE_THREAD.submit(self._logprob, action).result()
        self._total += kl
        return step.plus(-self.coef * kl, reference_kl=self._total)

    def _logprob(self, action: Action) -> float:
        import torch

        from fastrl.models.logprobs import packed_logprobs
        from fastrl.models.packing import pack

        ids = [*action.context_ids, *action.token_ids]
        trajectory = Trajectory(
            ids, [Turn(len(action.context_ids), len(ids), None)], list(action.logprobs), 0
        )
        (batch,) = pack([trajectory], len(ids), self.model.device)
        with torch.no_grad():
            return packed_logprobs(self.model, batch, self.temperature)[0].double().sum().item()


@functools.lru_cache(maxsize=2)
def _load(name: str) -> Any:
    from fastrl.models.loading import load_model, resolve_device, scoring_dtype

    device = resolve_device("auto")
    return load_model(name, scoring_dtype(device)).requires_grad_(False).to(device)


def _finite(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return value
