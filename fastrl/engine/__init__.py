"""The rollout engine."""

from fastrl.engine.engine import Engine
from fastrl.engine.requests import Completion, SamplingParams

__all__ = ["Completion", "Engine", "SamplingParams"]
