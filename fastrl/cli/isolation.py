"""A command has no program around it to share state with the user's code, so a worker can hold that."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pydantic import BaseModel

from fastrl.user_code.worker import in_worker, source_of


def isolating(config: BaseModel) -> AbstractContextManager[None]:
    """Moves the user's code to a worker process, if any of it has a time limit."""
    settings = config.model_dump()
    stages = [settings, *settings.get("tasks", ())]

    def taken(*names: str) -> list[str]:
        return list(_strings([stage.pop(name, None) for stage in stages for name in names]))

    envs, players, scorers = taken("env"), taken("agent", "tools"), taken("reward", "judge")
    timed = any(stage.get("reward_timeout") for stage in stages) or any(map(source_of, envs + players))
    # Ray's workers load the code for themselves, and a stored run may name more of it.
    if not timed or settings.get("rollout_workers") or settings.get("run"):
        return nullcontext()
    return in_worker(players + scorers, _strings(settings), envs)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.removeprefix("reward:")
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
