"""Supervised steps before the first rollout."""

from typing import Self

from pydantic import model_validator

from fastrl.config.base import Settings, Unused, setting
from fastrl.models.scratch import scratch_shape

NO_WARM_UP = Unused("without sft_steps", lambda v: not v["sft_steps"])


class WarmUpSettings(Settings):
    topic = "supervised steps before RL"

    sft_steps: int = setting(0, ge=0, whole_run=True)
    """First imitate the environment's scripted player for this many steps. The model may then be a new one,
    scratch:LAYERSxWIDTH."""
    sft_episodes: int = setting(32, NO_WARM_UP, ge=1, whole_run=True)
    """Each supervised step has this many demonstrations."""
    sft_learning_rate: float | None = setting(None, NO_WARM_UP, gt=0, le=1, whole_run=True)
    """The supervised steps peak at this learning rate: by default 3e-3 for a new model, and else 3e-5."""

    @model_validator(mode="after")
    def _a_new_model_is_warmed_up(self) -> Self:
        if scratch_shape(self.model) and not self.sft_steps:
            raise ValueError(f"{self.model} is a new model, which needs sft_steps to learn the task's words")
        return self
