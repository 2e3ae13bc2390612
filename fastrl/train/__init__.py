"""Training and evaluation. docs/training.md is the manual."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastrl.train.config import EvalConfig, TrainConfig
    from fastrl.train.config_files import load_config
    from fastrl.train.continual.updates import analyse_updates
    from fastrl.train.evaluation import evaluate
    from fastrl.train.rl import train

__all__ = ["EvalConfig", "TrainConfig", "analyse_updates", "evaluate", "load_config", "train"]
_HOMES = {
    "EvalConfig": "config",
    "TrainConfig": "config",
    "analyse_updates": "continual.updates",
    "evaluate": "evaluation",
    "load_config": "config_files",
    "train": "rl",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the loop and the learner import without pydantic and tomli-w.
    if name in _HOMES:
        return getattr(importlib.import_module(f"fastrl.train.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fastrl.train' has no attribute {name!r}")
