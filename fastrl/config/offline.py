"""The configs of `fastrl sft`, `fastrl reward` and `fastrl dpo`."""

from typing import Any, Literal, Self

from pydantic import model_validator

from fastrl.config.base import COMMON, Data, Unused, setting
from fastrl.config.prompts import PromptSettings
from fastrl.config.run import EVAL_DATA_GIVEN, EVALUATION, HARDWARE, RunSettings, learning_rate_setting
from fastrl.learner.losses.preferences import check_direct_loss

SYSTEM_PROMPT = "This system message is put before each prompt that has none."
STEPS_GIVEN = Unused("once steps is given", lambda v: v["steps"] is not None)


class OfflineSettings(RunSettings, PromptSettings):
    topic = "data"

    steps: int | None = setting(None, ge=0, group=COMMON, may_change=True)  # type: ignore[assignment]
    """The run learns from this many batches. By default it takes as many as make up --epochs."""
    data: Data = setting(group=COMMON)
    """The examples are in this file, saved data set (FOLDER:SPLIT) or data set on the hub
    (NAME[:CONFIG]:SPLIT)."""
    prompt_column: str | None = None
    """The prompts are in this column, or in several separated by commas. The usual names need no flag."""
    epochs: int = setting(1, STEPS_GIVEN, ge=1, may_change=True, group=COMMON)
    """Make this many passes over the data, unless --steps is given."""
    batch_size: int = setting(8, ge=1, group=COMMON)
    """Each step takes this many examples, pairs or rankings."""
    max_length: int | None = setting(None, ge=2)
    """A prompt with its answer has at most this many tokens. By default the limit is the model's context."""
    eval_size: int = setting(100, EVAL_DATA_GIVEN, ge=0, group=EVALUATION)
    """Hold out this many prompts, at most a fifth of all, and evaluate on them before and after."""
    dtype: Literal["auto", "float32", "bfloat16"] = setting("auto", group=HARDWARE)
    """Nothing is generated here, so this stands for --train-dtype where that is auto."""


class PreferenceSettings(OfflineSettings):
    chosen_column: str | None = None
    """The better answers are in this column."""
    rejected_column: str | None = None
    """The worse answers are in this column."""

    @property
    def columns(self) -> dict[str, Any]:
        return self.model_dump(include={"prompt_column", "chosen_column", "rejected_column"})


class SftConfig(OfflineSettings):
    """Fine-tune a model on conversations, or on prompts with completions."""

    command = "sft"

    learning_rate: float = learning_rate_setting(3e-5)
    system_prompt: str | None = setting(None, description=SYSTEM_PROMPT)
    answer_column: str | None = None
    """The completions are in this column."""


class RewardConfig(PreferenceSettings):
    """Train a Bradley-Terry reward model on pairs or rankings."""

    command = "reward"
    topic = "loss"

    learning_rate: float = learning_rate_setting(3e-5)
    head_learning_rate: float = setting(5e-4, ge=0, le=1)
    """The last layer, which starts at 0 and so has further to go, has this learning rate."""
    center_coef: float = setting(0.01, ge=0)
    """A penalty on the squared sum of a pair's scores, which keeps them near 0, has this weight."""


class DpoConfig(PreferenceSettings):
    """Train a model on pairs or rankings directly, by DPO, IPO or SLiC."""

    command = "dpo"
    topic = "loss"

    system_prompt: str | None = setting(None, group="data", description=SYSTEM_PROMPT)
    loss: Literal["dpo", "ipo", "slic"] = "dpo"
    """The loss on a pair is logistic (dpo), squared (ipo) or a hinge (slic)."""
    beta: float = setting(0.1, gt=0)
    """A larger beta keeps the model closer to where it started."""
    label_smoothing: float = setting(0.0, ge=0, lt=0.5)
    """The dpo loss takes this share of the labels to be wrong."""

    @model_validator(mode="after")
    def _smoothing_fits_the_loss(self) -> Self:
        check_direct_loss(self.loss, self.beta, self.label_smoothing)
        return self
