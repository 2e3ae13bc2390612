"""The rollout engine. docs/engine.md is the manual."""

from fastrl.engine.engine import Engine
from fastrl.engine.requests import Completion, SamplingParams

__all__ = ["Completion", "Engine", "SamplingParams"]
