"""Training and evaluation. docs/training.md is the manual."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastrl.train.config import EvalConfig, TrainConfig
    from fastrl.train.config_files import load_config
    from fastrl.train.continual.updates import analyse_updates
    from fastrl.train.evaluation import evaluate
    from fastrl.train.offline.config import DpoConfig, RewardConfig, SftConfig
    from fastrl.train.offline.dpo import dpo
    from fastrl.train.offline.reward import reward
    from fastrl.train.offline.sft import sft
    from fastrl.train.rl import train

__all__ = [
    "DpoConfig",
    "EvalConfig",
    "RewardConfig",
    "SftConfig",
    "TrainConfig",
    "analyse_updates",
    "dpo",
    "evaluate",
    "load_config",
    "reward",
    "sft",
    "train",
]
_HOMES = {
    "EvalConfig": "config",
    "TrainConfig": "config",
    "analyse_updates": "continual.updates",
    "evaluate": "evaluation",
    "load_config": "config_files",
    "train": "rl",
    **dict.fromkeys(("DpoConfig", "RewardConfig", "SftConfig"), "offline.config"),
    **{name: f"offline.{name}" for name in ("dpo", "reward", "sft")},
}


def __getattr__(name: str) -> Any:
    # On first use, so that the loop and the learner import without pydantic and tomli-w.
    if name in _HOMES:
        return getattr(importlib.import_module(f"fastrl.train.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fastrl.train' has no attribute {name!r}")
