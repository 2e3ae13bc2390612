"""Call an environment's or a transform's methods, and check what they return."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from fastrl.envs.base import Context, Info, Observation, Step
from fastrl.rewards.scoring import MAX_REWARD
from fastrl.user_code.calling import Caller, attempt
from fastrl.user_code.outages import retrying

# One event loop for every episode, so that async environments can share a client.
_CALLER = Caller("fastrl-env")


def awaited(result: Any) -> Any:
    """What a plain or an async call came to."""
    if not inspect.isawaitable(result):
        return result
    return _CALLER.start("an environment", lambda: result, inline=True).wait().result()


def asked(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What a function that may use a service returns, plain or async. During an outage it is called again."""
    return retrying(lambda: attempt(lambda: awaited(function(*args, **kwargs)))).result()


def accepts(function: Callable[..., Any], name: str) -> bool:
    """Whether it has a parameter of this name. `**kwargs` does not count: it would swallow the value."""
    return name in parameters(function)


def parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    if inspect.ismethod(function):  # a new object for each episode, but one function
        return _method_parameters(function.__func__)[1:]
    return _parameters(function)


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function).parameters)
    except ValueError:  # some built-ins have no signature
        return ()


_method_parameters = functools.lru_cache(maxsize=256)(_parameters)


def as_opening(result: Any, who: str) -> tuple[Observation, Info]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{who} must return (observation, info), not {result!r:.80}")
    return _as_observation(result[0], who), _as_info(result[1], who)


def as_step(result: Any, who: str) -> Step:
    """With the observation as a list of messages or a `Context`."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise TypeError(
            f"{who} must return (observation, reward, terminated, truncated, info), not {result!r:.80}"
        )
    observation, reward, terminated, truncated, info = result
    for name, flag in ("terminated", terminated), ("truncated", truncated):
        if _number(flag) not in (0, 1):
            raise TypeError(f"{who} returned {flag!r:.80} for {name}, which must be True or False")
    return Step(
        _as_observation(observation, who),
        as_reward(reward, who),
        bool(terminated),
        bool(truncated),
        _as_info(info, who),
    )


def as_reward(reward: Any, who: str) -> float | None:
    if reward is not None and not abs(_number(reward)) <= MAX_REWARD:
        raise ValueError(f"{who} returned the reward {reward!r:.80}; a reward is a finite number, or None")
    return None if reward is None else _number(reward)


def _as_observation(observation: Any, who: str) -> Observation:
    if isinstance(observation, Context):
        return observation
    if observation is None or isinstance(observation, str):
        return [{"role": "user", "content": observation}] if observation else []
    if isinstance(observation, list) and all(map(_is_message, observation)):
        return [dict(message) for message in observation]
    raise TypeError(
        f"{who} returned the observation {observation!r:.80}; an observation is a str, or a list of "
        'messages like {"role": "user", "content": "..."}'
    )


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or "tool_calls" in message)
    )


def _as_info(info: Any, who: str) -> Info:
    if not isinstance(info, Mapping):
        raise TypeError(f"{who} returned {info!r:.80} for info, which must be a dict")
    if "success" in info and not 0 <= _number(info["success"]) <= 1:
        raise ValueError(f'{who} returned {info["success"]!r:.80} for info["success"]: not a bool or 0 to 1')
    metrics = info.get("metrics", {})
    if not isinstance(metrics, Mapping) or not all(math.isfinite(_number(v)) for v in metrics.values()):
        raise ValueError(f'{who} returned {metrics!r:.80} for info["metrics"]: not a dict of finite numbers')
    return dict(info)


def _number(value: Any) -> float:
    """NaN for whatever is not one real number."""
    try:
        value = value.item() if hasattr(value, "item") else value  # a NumPy or torch scalar
        return float(value) if isinstance(value, numbers.Real) else math.nan
    except (ValueError, RuntimeError, OverflowError):
        return math.nan
