"""Supervised steps before the first rollout."""

from typing import Self

from pydantic import Field, model_validator

from fastrl.models.scratch import scratch_shape
from fastrl.train.settings.base import Settings


class WarmUpSettings(Settings):
    sft_steps: int = Field(default=0, ge=0)
    """Supervised steps on the environment's scripted player first. The model may be scratch:LAYERSxWIDTH."""
    sft_episodes: int = Field(default=32, ge=1)
    """Demonstrations in each of them."""
    sft_learning_rate: float | None = Field(default=None, gt=0, le=1)
    """Their highest learning rate. By default 3e-3 for a scratch model, and 3e-5 for any other."""

    @model_validator(mode="after")
    def _a_new_model_is_warmed_up(self) -> Self:
        if scratch_shape(self.model) and not self.sft_steps:
            raise ValueError(f"{self.model} is a new model, which needs sft_steps to learn the task's words")
        return self
