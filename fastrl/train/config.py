"""The configs of `fastrl eval` and `fastrl train`, put together from the settings of each topic."""

from typing import Any

from pydantic import Field, field_validator

from fastrl.train.settings.base import RunSettings
from fastrl.train.settings.continual import ContinualSettings
from fastrl.train.settings.judging import JudgeSettings, SeaSettings
from fastrl.train.settings.on_ray import RaySettings
from fastrl.train.settings.parallel import ParallelSettings
from fastrl.train.settings.policy import PolicySettings
from fastrl.train.settings.rlhf import RlhfSettings
from fastrl.train.settings.sampling import SamplingSettings
from fastrl.train.settings.warm_up import WarmUpSettings


class EvalConfig(SamplingSettings):
    """Measure a model's accuracy, pass@k and lengths."""

    samples: int = Field(default=1, ge=1)
    """Completions for each problem."""
    temperature: float | None = Field(default=None, ge=0)
    """By default 0 (greedy) for one sample, and 1 for more."""
    limit: int | None = Field(default=None, ge=1)
    """Use only this many problems."""
    out: str | None = None
    """A new JSONL file for the episodes."""
    probes: bool = False
    """Also measure accuracy and self-reflection under each prompt template: r1, qwen_math, chat and none."""
    baseline: str | None = None
    """The model before training, to be measured in the same way."""
    run: str | None = None
    """A folder of `fastrl train`: compare its first and last model, on its held-out problems and settings."""

    @field_validator("baseline", "run", mode="before")
    @classmethod
    def _more_paths_as_text(cls, value: Any) -> Any:
        return cls._path_as_text(value)


class TrainConfig(
    ParallelSettings,
    RlhfSettings,
    RaySettings,
    SeaSettings,
    JudgeSettings,
    ContinualSettings,
    WarmUpSettings,
    PolicySettings,
    RunSettings,
    SamplingSettings,
):
    """Improve a model by reinforcement learning."""

    command = "train"

    eval_size: int = Field(default=100, ge=0)
    """Problems to hold out, and evaluate on before and after."""
    eval_samples: int = Field(default=1, ge=1)
    """Completions for each held-out problem."""
    eval_temperature: float | None = Field(default=None, ge=0)
    """By default 0 (greedy) for one sample, and 1 for more."""
