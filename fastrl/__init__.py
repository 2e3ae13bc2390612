"""Reinforcement learning for language models, on a native rollout engine."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastrl.algorithms import Algorithm, Experience
    from fastrl.engine import Completion, Engine, SamplingParams
    from fastrl.learner import Learner
    from fastrl.types import Trajectory

__all__ = ["Algorithm", "Completion", "Engine", "Experience", "Learner", "SamplingParams", "Trajectory"]
__version__ = "0.3.0"

_HOMES = {
    **dict.fromkeys(("Algorithm", "Experience"), "algorithms"),
    **dict.fromkeys(("Completion", "Engine", "SamplingParams"), "engine"),
    "Learner": "learner",
    "Trajectory": "types",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `import fastrl.ops` does not pay for transformers.
    if name in _HOMES:
        return getattr(importlib.import_module(f"fastrl.{_HOMES[name]}"), name)
    if name == "ops":
        return importlib.import_module("fastrl.ops")
    raise AttributeError(f"module 'fastrl' has no attribute {name!r}")
