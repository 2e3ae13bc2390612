"""Learning from a judge as the run goes."""

import os
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fastrl.train.settings.base import Settings


class JudgeSettings(Settings):
    judge: str | None = None
    """Who compares answers: file.py:function, reward:REWARD, model:NAME, classifier:NAME, llm:NAME or
    person. With a judge there are no reward functions by default."""
    labels: str | None = None
    """A file for the judge's labels, which runs may share. By default labels.jsonl in the run folder."""

    @field_validator("labels", mode="before")
    @classmethod
    def _labels_as_text(cls, value: Any) -> Any:
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value

    @model_validator(mode="before")
    @classmethod
    def _defaults_for_a_judge(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        defaults: dict[str, Any] = {"reward": ()} if settings.get("judge") else {}
        if settings.get("algorithm") == "sea":
            defaults["group_size"] = 20
        elif settings.get("algorithm") == "mtpo" or str(settings.get("judge")).split(":")[0] == "person":
            defaults["group_size"] = 2  # one question; a group of 8 is 28
        return defaults | settings


class SeaSettings(Settings):
    sea_mode: Literal["best_arm", "explore_exploit", "passive", "offline"] = "best_arm"
    """How sea picks the two of group_size answers that the judge sees. The last two are its baselines."""
    loss: Literal["dpo", "ipo", "slic"] = "dpo"
    """Of sea, on each pair."""
    beta: float = Field(default=0.1, gt=0)
    """The weight, in that loss, of the log-ratio to the starting model."""
    replay_updates: int = Field(default=0, ge=0)
    """Further updates in each step of sea, on pairs drawn from all that the judge has labelled."""
    judge_share: float = Field(default=0.7, gt=0, le=1)
    """The share of prompts that go to the judge. The pairs of the others are model-labelled."""
    burn_in: int = Field(default=5, ge=0)
    """The first steps, in which the judge gets every prompt."""
    ensemble_size: int = Field(default=20, ge=2, le=1024)
    """Heads in sea's reward model."""
    ensemble_updates: int = Field(default=5, ge=1)
    """Their updates in each step."""
    ensemble_learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """Their learning rate."""

    @model_validator(mode="after")
    def _fits_sea(self) -> Self:
        values = vars(self)
        if values["algorithm"] != "sea":
            for name, field in SeaSettings.model_fields.items():
                if name not in Settings.model_fields and values[name] != field.default:
                    raise ValueError(f"{name} is a setting of --algorithm sea, not of {values['algorithm']}")
        elif values["group_size"] < 2:
            raise ValueError("sea picks two of a prompt's answers: group_size must be at least 2")
        elif values["kl_coef"] or values["gamma"] != 1:
            raise ValueError("sea has no kl_coef or gamma; beta keeps it near the starting model")
        return self
