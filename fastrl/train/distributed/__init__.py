"""One run on several processes, as torchrun starts them. docs/scaling.md is the manual."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastrl.train.config import TrainConfig
    from fastrl.train.distributed.ranks import Ranks

ONE_PROCESS_SETTINGS = ("judge", "tasks", "reward_pairs", "rollout_workers")


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def require_one_process(what: str) -> None:
    """Several would each do all of the work, and race for the folder."""
    if (count := process_count()) > 1:
        raise ValueError(f"{what} runs in one process, not {count}: start it without torchrun")


def join(config: "TrainConfig") -> "Ranks | None":
    """None for a lone process. Call it before anything is loaded: it chooses this rank's device."""
    if process_count() == 1:
        return None
    for name in ONE_PROCESS_SETTINGS:
        if getattr(config, name):
            require_one_process(f"training with `{name}`")
    from fastrl.train.distributed import ranks

    return ranks.connect(ranks.own_device(config.device))
