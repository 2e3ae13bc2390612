"""The configs of `fastrl sft`, `fastrl reward` and `fastrl dpo`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fastrl.algorithms.preference_losses import check_direct_loss
from fastrl.train.settings.base import RunSettings


class OfflineSettings(RunSettings):
    steps: int | None = Field(default=None, ge=0)  # type: ignore[assignment]
    """How many batches to learn from. By default, as many as make up --epochs."""
    data: str
    """A JSONL, JSON, CSV, TSV or Parquet file."""
    prompt_column: str | None = None
    """The column of the prompts, or several separated by commas. The usual names are found without it."""
    epochs: int = Field(default=1, ge=1)
    """Passes over the data, unless --steps is given."""
    batch_size: int = Field(default=8, ge=1)
    """Examples, pairs or rankings in each step."""
    max_length: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt with its answer. By default the model's context."""
    chat_template: bool = True
    """Send string prompts as a user message, if the model has a chat template."""
    eval_size: int = Field(default=100, ge=0)
    """Prompts to hold out, and evaluate on before and after; at most a fifth of all."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the arithmetic: by default bfloat16 on a GPU. Trained weights are always float32."""


class PreferenceSettings(OfflineSettings):
    chosen_column: str | None = None
    """The column of the better answers."""
    rejected_column: str | None = None
    """The column of the worse answers."""

    @property
    def columns(self) -> dict[str, str | None]:
        return self.model_dump(include={"prompt_column", "chosen_column", "rejected_column"})


class SftConfig(OfflineSettings):
    """Fine-tune a model on conversations, or on prompts with completions."""

    command = "sft"

    learning_rate: float = Field(default=3e-5, ge=0, le=1)
    """AdamW's, constant."""
    answer_column: str | None = None
    """The column of the completions."""


class RewardConfig(PreferenceSettings):
    """Train a Bradley-Terry reward model on pairs or rankings."""

    command = "reward"

    learning_rate: float = Field(default=3e-5, ge=0, le=1)
    """AdamW's, constant."""
    head_learning_rate: float = Field(default=5e-4, ge=0, le=1)
    """Of the last layer, which starts at 0 and so has further to go."""
    center_coef: float = Field(default=0.01, ge=0)
    """The weight of a penalty on the squared sum of a pair's scores, which keeps them near 0."""
    lora_rank: int = Field(default=0, ge=0, le=0)
    """A reward model is trained in full, so this must be 0."""


class DpoConfig(PreferenceSettings):
    """Train a model on pairs or rankings directly, by DPO, IPO or SLiC."""

    command = "dpo"

    loss: Literal["dpo", "ipo", "slic"] = "dpo"
    """The logistic, squared or hinge loss."""
    beta: float = Field(default=0.1, gt=0)
    """Larger keeps the model closer to where it started."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """For the dpo loss: the share of labels that is taken to be wrong."""

    @model_validator(mode="after")
    def _smoothing_fits_the_loss(self) -> Self:
        check_direct_loss(self.loss, self.beta, self.label_smoothing)
        return self
