"""Training and evaluation. docs/training.md is the manual."""

from fastrl.train.config import EvalConfig, TrainConfig
from fastrl.train.config_files import load_config
from fastrl.train.job import evaluate, train

__all__ = ["EvalConfig", "TrainConfig", "evaluate", "load_config", "train"]
