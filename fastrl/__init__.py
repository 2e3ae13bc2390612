"""Reinforcement learning for language models, on a native rollout engine."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastrl.engine import Completion, Engine, SamplingParams

__all__ = ["Completion", "Engine", "SamplingParams"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # On first use, so that `import fastrl.ops` does not pay for transformers.
    if name in __all__:
        return getattr(importlib.import_module("fastrl.engine"), name)
    if name == "ops":
        return importlib.import_module("fastrl.ops")
    raise AttributeError(f"module 'fastrl' has no attribute {name!r}")
