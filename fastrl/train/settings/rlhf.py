"""Training a reward model on a judge's labels, before RL against it."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from fastrl.train.settings.base import Settings


class RlhfSettings(Settings):
    reward_pairs: int = Field(default=0, ge=0)
    """Above 0, the judge labels this many pairs, and a reward model trained on them pays in its place."""
    reward_base: str | None = None
    """The model from which that reward model starts. By default the policy, after its sft_steps."""
    reward_epochs: int = Field(default=1, ge=1)
    """Its passes over the pairs."""
    reward_learning_rate: float = Field(default=3e-5, gt=0, le=1)
    """Its learning rate."""
    sft_data: str | None = None
    """With reward_pairs, the demonstrations for sft_steps, as `fastrl sft` reads them."""

    @field_validator("reward_base", "sft_data", mode="before")
    @classmethod
    def _stage_paths_as_text(cls, value: Any) -> Any:
        return cls._path_as_text(value)

    @model_validator(mode="after")
    def _stages_have_pairs(self) -> Self:
        if not self.reward_pairs and (self.reward_base or self.sft_data):
            raise ValueError("reward_base and sft_data need reward_pairs above 0")
        values = vars(self)
        if self.reward_pairs and (values["env"] or values["tasks"] or (values["judge"] and values["reward"])):
            raise ValueError("with reward_pairs a judge decides the reward: give no env, tasks or reward")
        if self.reward_pairs and values["algorithm"] in ("sea", "mtpo"):
            raise ValueError(f"{values['algorithm']} asks the judge itself, so reward_pairs must be 0")
        return self
