"""The settings that every kind of training has."""

from typing import Any, ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from fastrl.config.base import COMMON, Data, Settings, Unused, setting

WITHOUT_LORA = Unused("without lora_rank", lambda v: not v["lora_rank"])
NOTHING_HELD_OUT = Unused("with eval_size 0", lambda v: not (v["eval_size"] or v["eval_data"]))
EVAL_DATA_GIVEN = Unused("with eval_data, all of which is used", lambda v: v["eval_data"] and v["eval_size"])
NO_EVALUATIONS = Unused("without eval_every", lambda v: not v["eval_every"])
Precision = Literal["auto", "float32", "bfloat16"]
OPTIMIZER, EVALUATION, HARDWARE = "optimiser and LoRA", "evaluation", Settings.topic


def learning_rate_setting(default: float) -> Any:
    about = "AdamW has this learning rate, at the peak of its schedule."
    return setting(default, ge=0, le=1, group=COMMON, may_change=True, description=about)


class RunSettings(Settings):
    command: ClassVar[str]  # the one that runs it
    topic = "checkpoints and logs"

    out: str | None = setting(None, group=COMMON, may_change=True, whole_run=True, path=True)
    """The run is written to this folder. By default it is a new one under runs/."""
    steps: int = setting(100, ge=0, group=COMMON, may_change=True)
    """The run learns from this many batches."""
    learning_rate: float = learning_rate_setting(3e-6)
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", group=OPTIMIZER, may_change=True
    )
    """After warmup_steps the learning rate stays, or falls to 0 by the end along a line or half a cosine."""
    warmup_steps: int = setting(0, ge=0, group=OPTIMIZER, may_change=True)
    """The learning rate climbs to its peak over this many steps."""
    weight_decay: float = setting(0.0, ge=0, group=OPTIMIZER)
    """AdamW has this weight decay."""
    max_grad_norm: float = setting(1.0, gt=0, group=OPTIMIZER)
    """A gradient with a larger norm is scaled down to this."""
    train_dtype: Precision = setting("auto", group=HARDWARE)
    """Training's matrix products run in this precision; trained weights are float32 in either. auto is
    bfloat16 on a GPU and where a CPU is faster in it, unless --dtype is float32."""
    micro_batch_tokens: int | None = setting(None, ge=1, group=HARDWARE, may_change=True)
    """One backward pass takes at most this many tokens, which changes the memory needed and not the result.
    By default the memory plan decides."""
    activation_checkpointing: bool = setting(False, group=HARDWARE, may_change=True)
    """Run each layer again in the backward pass instead of keeping its activations. Without this, the memory
    plan does so only where it must."""
    fsdp: bool = setting(False, group=HARDWARE, may_change=True, whole_run=True)
    """Under torchrun, shard weights, gradients and the optimiser's state over the ranks with FSDP2."""
    lora_rank: int = setting(0, ge=0, group=COMMON)
    """Above 0, freeze the model and train a LoRA adapter of this rank. It needs a higher learning rate."""
    lora_alpha: float = setting(32.0, WITHOUT_LORA, gt=0, le=1e6, group=OPTIMIZER)
    """The adapter is scaled by lora_alpha / lora_rank."""
    lora_targets: tuple[str, ...] = setting((), group=OPTIMIZER)
    """Adapt these layers, such as q_proj v_proj. By default all linear layers but the output layer are."""
    eval_data: Data | None = setting(None, group=EVALUATION)
    """Evaluate on all of this, which is given as --data is, and hold nothing of --data out."""
    eval_every: int = setting(0, NOTHING_HELD_OUT, ge=0, group=EVALUATION, may_change=True, whole_run=True)
    """Also evaluate every so many steps."""
    save_every: int = setting(0, ge=0, may_change=True, whole_run=True)
    """Write a checkpoint every so many steps. With 0, one is written only if the run stops early."""
    keep_checkpoints: int = setting(2, ge=1, may_change=True, whole_run=True)
    """Only this many of the newest checkpoints are kept."""
    keep_best: bool = setting(False, NOTHING_HELD_OUT, NO_EVALUATIONS, may_change=True, whole_run=True)
    """Also keep the model that did best in an evaluation, in best/ in the run folder."""
    save_dtype: Precision = setting("auto", may_change=True, whole_run=True)
    """The model is stored in this precision; auto is float32. bfloat16 is rounded without bias, so that
    small updates survive on average."""
    tensorboard: bool = setting(False, may_change=True, whole_run=True)
    """Also write the metrics for TensorBoard, to tensorboard/ in the run folder."""
    wandb: bool = setting(False, may_change=True, whole_run=True)
    """Also send the settings and metrics to Weights & Biases; its WANDB_* variables apply."""

    @property
    def training_precision(self) -> str:
        """With auto, train_dtype follows dtype, so a config that was stored without it runs as it began."""
        dtype = getattr(self, "dtype", "auto")
        # Where nothing is generated, dtype has no other meaning.
        follows = dtype == "float32" or self.command != "train"
        return dtype if self.train_dtype == "auto" and follows else self.train_dtype

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _one_target_as_many(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _targets_have_a_rank(self) -> Self:
        if self.lora_targets and not self.lora_rank:
            raise ValueError("lora_targets needs a lora_rank above 0")
        return self
