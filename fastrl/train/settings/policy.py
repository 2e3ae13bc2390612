"""How rewards become updates."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fastrl.algorithms import ALGORITHMS
from fastrl.train.settings.base import Settings

AlgorithmName = Literal[
    "dr_grpo",
    "grpo",
    "rloo",
    "reinforce++",
    "dapo",
    "gspo",
    "reinforce",
    "rebn",
    "ppo",
    "turn_ppo",
    "mtpo",
    "sea",
]


class PolicySettings(Settings):
    algorithm: AlgorithmName = "dr_grpo"
    """How rewards become updates."""
    prompts_per_step: int = Field(default=8, ge=1)
    """Problems in a batch."""
    group_size: int = Field(default=8, ge=1)
    """Completions for each problem."""
    temperature: float = Field(default=1.0, gt=0)
    """Of sampling, and of the log-probs that are trained, except that sea's are at 1."""
    epochs: int = Field(default=1, ge=1)
    """Updates on each batch. Clipping acts from the second."""
    clip: float | None = Field(default=None, ge=0)
    """The ratio's range below 1. By default the algorithm's."""
    clip_high: float | None = Field(default=None, ge=0)
    """The ratio's range above 1. By default the algorithm's, or the same as clip."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of the KL to the starting model. Above 0, a frozen copy of that model is kept."""
    kl_target: float | None = Field(default=None, gt=0)
    """Adapt kl_coef so that an episode's KL to the starting model approaches this many nats."""
    kl_horizon: int = Field(default=10000, ge=1)
    """The episodes over which kl_coef may change by a fifth."""
    importance_cap: float = Field(default=2.0, ge=1)
    """The most weight that a token gets for being likelier under the learner than under the sampler."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount: for each token in ppo, and for each turn in reinforce, rebn and turn_ppo."""
    lam: float = Field(default=0.95, ge=0, le=1)
    """GAE's lambda."""
    value_coef: float = Field(default=0.5, ge=0)
    """The weight of the critic's loss."""
    value_clip: float = Field(default=0.2, ge=0)
    """How far from its first estimate of a batch the critic is trained to move."""
    value_learning_rate: float = Field(default=3e-4, ge=0, le=1)
    """Of the value head."""

    @model_validator(mode="after")
    def _fits_the_algorithm(self) -> Self:
        if (algorithm := ALGORITHMS.get(self.algorithm)) is None:  # sea has no advantages
            return self
        if self.group_size < 2 and algorithm.needs_groups:
            raise ValueError(
                f"{self.algorithm} compares the samples of a group: group_size must be at least 2"
            )
        if self.gamma != 1 and not algorithm.discounts:
            users = ", ".join(name for name, other in ALGORITHMS.items() if other.discounts)
            raise ValueError(f"{self.algorithm} has no discount: set gamma to 1, or use one of {users}")
        if self.kl_target and not self.kl_coef:
            raise ValueError("kl_target adapts kl_coef, which must start above 0")
        return self
