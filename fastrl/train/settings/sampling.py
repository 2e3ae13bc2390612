"""Where episodes come from, and how they are sampled and scored."""

import json
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from fastrl.train.settings.base import Settings


class SamplingSettings(Settings):
    data: str | None = None
    """A JSONL, JSON, CSV, TSV or Parquet file of problems. Without one, generated sums are used."""
    prompt_column: str | None = None
    """The column of the prompts, or several separated by commas. The usual names are found without it."""
    answer_column: str | None = None
    """The column of the answers."""
    reward: tuple[str, ...] = ("math",)
    """Reward functions: math, package.module:function or file.py:function. The first decides accuracy.
    With an environment there are none by default."""
    reward_weights: tuple[float, ...] | None = None
    """One weight for each reward function."""
    reward_timeout: float | None = Field(default=None, gt=0)
    """Seconds that a reward function may take on one batch."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message."""
    chat_template: bool = True
    """Send string prompts as a user message, if the model has a chat template."""
    max_tokens: int = Field(default=256, ge=1)
    """The most tokens in a completion, or in one turn."""
    stop: tuple[str, ...] = ()
    """Strings that end a completion."""
    top_k: int = Field(default=0, ge=0)
    """Sample from this many of the likeliest tokens; 0 is off."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """The precision of generation. Trained weights are always float32."""
    cache_gib: float | None = Field(default=None, gt=0)
    """The most memory for the KV cache."""
    env: str | None = None
    """An environment: a built-in name, gem:ID, reasoning-gym:NAME, package.module:Class or file.py:Class."""
    env_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Its options, each as name=value."""
    tools: tuple[str, ...] = ()
    """Tools to add to it: calculator, python, search:PATH, browser:HOSTS, mcp:SERVER or file.py:function."""
    max_turns: int = Field(default=50, ge=1)
    """An episode is cut short after this many turns."""
    env_timeout: float = Field(default=60.0, gt=0, le=1e6)
    """Seconds that a reset or a step may take before its episode is given up."""
    env_workers: int = Field(default=64, ge=1, le=4096)
    """How many resets and steps may run at once."""

    @field_validator("reward", "reward_weights", "stop", "tools", mode="before")
    @classmethod
    def _one_as_many(cls, value: Any) -> Any:
        return (value,) if type(value) in (str, int, float) else value

    @field_validator("env_args", mode="before")
    @classmethod
    def _options_from_flags(cls, value: Any) -> Any:
        return as_options(value)

    @model_validator(mode="before")
    @classmethod
    def _an_env_pays_for_itself(cls, settings: Any) -> Any:
        return {"reward": (), **settings} if isinstance(settings, dict) and settings.get("env") else settings

    @model_validator(mode="after")
    def _options_have_an_env(self) -> Self:
        if self.env is None and (self.env_args or self.tools):
            raise ValueError(f"{'env_args' if self.env_args else 'tools'} needs an env, such as dataset")
        return self


def as_options(value: Any) -> Any:
    """["high=50", "style=terse"] as a dict. A value is JSON if it can be, and text otherwise."""
    if not isinstance(value, list | tuple):
        return value
    options = {}
    for item in value:
        name, equals, text = str(item).partition("=")
        if not equals or not name:
            raise ValueError(f"expected name=value, not {item!r}")
        try:
            options[name.replace("-", "_")] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            options[name.replace("-", "_")] = text
    return options
