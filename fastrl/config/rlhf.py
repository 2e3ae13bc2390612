"""Training a reward model on a judge's labels, before RL against it."""

from typing import Self

from pydantic import model_validator

from fastrl.config.base import Data, Settings, Unused, setting
from fastrl.config.warm_up import NO_WARM_UP

NO_PAIRS = Unused("without reward_pairs", lambda v: not v["reward_pairs"])


class RlhfSettings(Settings):
    topic = "a reward model before RL"

    reward_pairs: int = setting(0, ge=0, whole_run=True)
    """Above 0, the judge labels this many pairs, and a reward model trained on them pays in its place."""
    reward_base: str | None = setting(None, path=True)
    """The reward model starts from this model. By default it starts from the policy, after its sft_steps."""
    reward_epochs: int = setting(1, NO_PAIRS, ge=1)
    """The reward model makes this many passes over the pairs."""
    reward_learning_rate: float = setting(3e-5, NO_PAIRS, gt=0, le=1)
    """The reward model has this learning rate."""
    sft_data: Data | None = setting(None, NO_WARM_UP)
    """With reward_pairs, sft_steps imitates the demonstrations in this file, read as `fastrl sft` does."""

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
