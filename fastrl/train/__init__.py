"""Training and evaluation."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastrl.config.files import load_config
    from fastrl.config.offline import DpoConfig, RewardConfig, SftConfig
    from fastrl.config.train import EvalConfig, TrainConfig
    from fastrl.methods.continual.updates import analyse_updates
    from fastrl.train.commands import dpo, reward, sft, train
    from fastrl.train.evaluation import evaluate
    from fastrl.train.exporting import export

__all__ = [
    "DpoConfig",
    "EvalConfig",
    "RewardConfig",
    "SftConfig",
    "TrainConfig",
    "analyse_updates",
    "dpo",
    "evaluate",
    "export",
    "load_config",
    "reward",
    "sft",
    "train",
]
_HOMES = {
    **dict.fromkeys(("train", "sft", "reward", "dpo"), "train.commands"),
    **dict.fromkeys(("EvalConfig", "TrainConfig"), "config.train"),
    **dict.fromkeys(("DpoConfig", "RewardConfig", "SftConfig"), "config.offline"),
    "analyse_updates": "methods.continual.updates",
    "evaluate": "train.evaluation",
    "export": "train.exporting",
    "load_config": "config.files",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the loop and the learner import without pydantic and tomli-w.
    if name in _HOMES:
        return getattr(importlib.import_module(f"fastrl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fastrl.train' has no attribute {name!r}")
