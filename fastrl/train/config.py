"""Every setting of a run. Each is also a flag, and a key of config.toml."""

import difflib
import os
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fastrl.algorithms import ALGORITHMS


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model name or folder."""
    data: str | None = None
    """A JSONL, JSON, CSV, TSV or Parquet file of problems. Without one, generated sums are used."""
    prompt_column: str | None = None
    """The column of the prompts, or several separated by commas. The usual names are found without it."""
    answer_column: str | None = None
    """The column of the answers."""
    reward: tuple[str, ...] = ("math",)
    """Reward functions: math, package.module:function or file.py:function. The first decides accuracy."""
    reward_weights: tuple[float, ...] | None = None
    """One weight for each reward function."""
    reward_timeout: float | None = Field(default=None, gt=0)
    """Seconds that a reward function may take on one batch."""
    system_prompt: str | None = None
    """Put before each prompt that has no system message."""
    chat_template: bool = True
    """Send string prompts as a user message, if the model has a chat template."""
    max_tokens: int = Field(default=256, ge=1)
    """The most tokens in a completion."""
    stop: tuple[str, ...] = ()
    """Strings that end a completion."""
    top_k: int = Field(default=0, ge=0)
    """Sample from this many of the likeliest tokens; 0 is off."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides a file's held-out problems, the order of the others, and every sample."""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto."""
    dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """The precision of generation. Trained weights are always float32."""
    cache_gib: float | None = Field(default=None, gt=0)
    """The most memory for the KV cache."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ValueError("; ".join(_explain(fault, type(self)) for fault in error.errors())) from None

    @field_validator("model", "data", "out", mode="before", check_fields=False)
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value

    @field_validator("*", mode="before")
    @classmethod
    def _bool_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[info.field_name or ""].annotation is not bool:
            raise ValueError("this setting takes a value, not true or false")
        return value

    @field_validator("reward", "reward_weights", "stop", mode="before")
    @classmethod
    def _one_as_many(cls, value: Any) -> Any:
        return (value,) if type(value) in (str, int, float) else value


def _explain(fault: Any, config: type[BaseModel]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        similar = difflib.get_close_matches(key, config.model_fields, 1)
        return f"unknown setting {key!r}" + (f" (did you mean {similar[0]!r}?)" if similar else "")
    message: str = fault["msg"].removeprefix("Value error, ")
    return f"{key} = {fault['input']!r:.80}: {message[0].lower()}{message[1:]}" if key else message


class EvalConfig(_Config):
    """Measure a model's accuracy, pass@k and lengths."""

    samples: int = Field(default=1, ge=1)
    """Completions for each problem."""
    temperature: float | None = Field(default=None, ge=0)
    """By default 0 (greedy) for one sample, and 1 for more."""
    limit: int | None = Field(default=None, ge=1)
    """Use only this many problems."""
    out: str | None = None
    """A new JSONL file for the episodes."""


class TrainConfig(_Config):
    """Improve a model by reinforcement learning."""

    out: str | None = None
    """The run folder. By default a new one under runs/."""
    steps: int = Field(default=100, ge=0)
    """How many batches to sample and learn from."""
    algorithm: Literal["dr_grpo", "grpo", "rloo", "reinforce++", "dapo", "gspo"] = "dr_grpo"
    """How rewards become updates."""
    prompts_per_step: int = Field(default=8, ge=1)
    """Problems in a batch."""
    group_size: int = Field(default=8, ge=1)
    """Completions for each problem."""
    temperature: float = Field(default=1.0, gt=0)
    """Of sampling, and of the log-probs that are trained."""
    learning_rate: float = Field(default=3e-6, ge=0, le=1)
    """AdamW's, constant."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """A longer gradient is scaled down to this."""
    epochs: int = Field(default=1, ge=1)
    """Updates on each batch. Clipping acts from the second."""
    clip: float | None = Field(default=None, ge=0)
    """The ratio's range below 1. By default the algorithm's."""
    clip_high: float | None = Field(default=None, ge=0)
    """The ratio's range above 1. By default the algorithm's, or the same as clip."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of the KL to the starting model. Above 0, a frozen copy of that model is kept."""
    importance_cap: float = Field(default=2.0, ge=1)
    """The most weight that a token gets for being likelier under the learner than under the sampler."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one backward pass; it changes memory, not the result. 1024 on a CPU, 8192 on a GPU."""
    eval_size: int = Field(default=100, ge=0)
    """Problems to hold out, and evaluate on before and after."""
    eval_samples: int = Field(default=1, ge=1)
    """Completions for each held-out problem."""
    eval_temperature: float | None = Field(default=None, ge=0)
    """By default 0 (greedy) for one sample, and 1 for more."""
    save_every: int = Field(default=0, ge=0)
    """Write a checkpoint every so many steps. With 0, only if the run stops early."""

    @model_validator(mode="after")
    def _groups_have_a_baseline(self) -> Self:
        if self.group_size < 2 and ALGORITHMS[self.algorithm].needs_groups:
            raise ValueError(
                f"{self.algorithm} compares the samples of a group: group_size must be at least 2"
            )
        return self
