"""How settings are checked, and those that every kind of training has."""

import difflib
import os
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model name or folder."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides a file's held-out problems, the order of the others, and every sample."""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto."""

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


def _explain(fault: Any, config: type[BaseModel]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        similar = difflib.get_close_matches(key, config.model_fields, 1)
        return f"unknown setting {key!r}" + (f" (did you mean {similar[0]!r}?)" if similar else "")
    message: str = fault["msg"].removeprefix("Value error, ")
    return f"{key} = {fault['input']!r:.80}: {message[0].lower()}{message[1:]}" if key else message


class RunSettings(Settings):
    command: ClassVar[str]  # that runs it

    out: str | None = None
    """The run folder. By default a new one under runs/."""
    steps: int = Field(default=100, ge=0)
    """How many batches to learn from."""
    learning_rate: float = Field(default=3e-6, ge=0, le=1)
    """AdamW's, constant."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """A longer gradient is scaled down to this."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one backward pass; it changes memory, not the result. 1024 on a CPU, 8192 on a GPU."""
    activation_checkpointing: bool = False
    """Run each layer again in the backward pass instead of keeping its activations."""
    lora_rank: int = Field(default=0, ge=0)
    """Above 0, freeze the model and train a LoRA adapter of this rank. It needs a higher learning rate."""
    lora_alpha: float = Field(default=32.0, gt=0, le=1e6)
    """The adapter is scaled by lora_alpha / lora_rank."""
    lora_targets: tuple[str, ...] = ()
    """The layers to adapt, such as q_proj v_proj. By default every linear layer but the output layer."""
    eval_every: int = Field(default=0, ge=0)
    """Also evaluate every so many steps."""
    save_every: int = Field(default=0, ge=0)
    """Write a checkpoint every so many steps. With 0, only if the run stops early."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to tensorboard/ in the run folder."""
    wandb: bool = False
    """Also send the settings and metrics to Weights & Biases; its WANDB_* variables apply."""

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _one_target_as_many(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _targets_have_a_rank(self) -> Self:
        if self.lora_targets and not self.lora_rank:
            raise ValueError("lora_targets needs a lora_rank above 0")
        return self
