"""How rewards become updates."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from fastrl.algorithms import ALGORITHMS, Algorithm, load_algorithm
from fastrl.config.base import COMMON, FROM_PYTHON, Settings, Unused, setting
from fastrl.config.sampling import SAMPLING
from fastrl.user_code.importing import is_import_path

WITH_CRITIC = [name for name, algorithm in ALGORITHMS.items() if algorithm.critic]
NO_CRITIC = Unused(
    f"without a critic ({', '.join(WITH_CRITIC)})",
    lambda v: v["algorithm"] in {*ALGORITHMS, "sea"} - {*WITH_CRITIC},
)
NO_KL_TARGET = Unused("without kl_target", lambda v: not v["kl_target"])
IN_SEA = Unused("in sea", lambda v: v["algorithm"] == "sea")
SUPERVISED = Unused("when supervised", lambda v: v["supervised"])
TWO_ANSWERS = Unused(
    "in sea's baselines, which sample two answers",
    lambda v: v["sea_mode"] in ("passive", "offline") and v["group_size"] not in (2, 20),  # 20 is the default
)
NO_TEACHER = Unused("without a teacher", lambda v: not v["teacher"])
NO_CLIP = Unused("in sapo, which has a smooth gate instead", lambda v: v["algorithm"] == "sapo")
AGAINST_SAMPLER = Unused(
    "when the ratio is measured against the sampler",
    lambda v: (v["old_logprobs"] or getattr(ALGORITHMS.get(v["algorithm"]), "old_logprobs", "")) == "sampler",
)
IMPORTANCE = "importance weights"


class PolicySettings(Settings):
    topic = "algorithm"

    algorithm: str = setting(
        "dr_grpo",
        SUPERVISED,
        group=COMMON,
        description=f"The algorithm turns rewards into updates. It is one of {', '.join(ALGORITHMS)} "
        "and sea, or your own as file.py:NAME.",
    )
    prompts_per_step: int = setting(8, ge=1, group=COMMON)
    """A batch has this many problems."""
    group_size: int = setting(8, TWO_ANSWERS, SUPERVISED, ge=1, group=COMMON)
    """This many completions are sampled for each problem."""
    temperature: float = setting(1.0, SUPERVISED, gt=0, group=SAMPLING)
    """Completions are sampled at this temperature, and trained at it too, except in sea."""
    epochs: int = setting(1, SUPERVISED, ge=1)
    """Each batch is trained on this many times. Clipping acts from the second update."""
    minibatches: int = setting(1, IN_SEA, SUPERVISED, ge=1)
    """Each batch is split into this many parts, by whole groups, and each part makes an update."""
    clip: float | None = setting(None, IN_SEA, NO_CLIP, ge=0)
    """The probability ratio is clipped this far below 1. By default the algorithm decides."""
    clip_high: float | None = setting(None, IN_SEA, NO_CLIP, ge=0)
    """The probability ratio is clipped this far above 1. By default the algorithm decides, or else clip."""
    kl_coef: float = setting(0.0, SUPERVISED, ge=0)
    """The KL to the starting model has this weight. Above 0, a frozen copy of that model is kept."""
    kl_target: float | None = setting(None, IN_SEA, gt=0)
    """Adapt kl_coef so that an episode's KL to the starting model approaches this many nats."""
    kl_horizon: int = setting(10000, NO_KL_TARGET, ge=1)
    """kl_coef changes by at most a fifth over this many episodes."""
    entropy_coef: float = setting(0.0, IN_SEA, SUPERVISED, ge=0)
    """The policy's mean entropy is subtracted from the loss with this weight."""
    mask_truncated: bool = setting(False, IN_SEA, SUPERVISED)
    """Do not train on episodes that a limit cut off. Their rewards still count in the baseline."""
    old_logprobs: Literal["learner", "sampler"] | None = setting(None, IN_SEA, group=IMPORTANCE)
    """The ratio is measured against these log-probs. By default they are the sampler's in cispo, sapo and
    dppo, and otherwise the learner's from before the batch's first update."""
    importance_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = setting(
        "token_truncate", IN_SEA, AGAINST_SAMPLER, group=IMPORTANCE
    )
    """The learner's probability over the sampler's weighs each token or each whole episode. Outside its
    bounds, a weight is truncated to them or masked to 0."""
    importance_floor: float = setting(0.0, IN_SEA, AGAINST_SAMPLER, ge=0, le=1, group=IMPORTANCE)
    """An importance weight has this lower bound."""
    importance_cap: float = setting(2.0, IN_SEA, AGAINST_SAMPLER, ge=1, group=IMPORTANCE)
    """An importance weight has this upper bound."""
    replay_routing: bool = setting(True, IN_SEA, SUPERVISED, group=IMPORTANCE, may_change=True)
    """In a mixture of experts, train each token on the experts that the sampler chose for it."""
    gamma: float = setting(1.0, ge=0, le=1)
    """This discount applies to each token in ppo, and to each turn in reinforce, rebn and turn_ppo."""
    lam: float = setting(0.95, NO_CRITIC, ge=0, le=1)
    """Generalised advantage estimation (GAE) uses this lambda."""
    value_coef: float = setting(0.5, NO_CRITIC, ge=0)
    """The critic's loss has this weight."""
    value_clip: float = setting(0.2, NO_CRITIC, ge=0)
    """The critic is trained to move at most this far from its first estimate of a batch."""
    value_learning_rate: float = setting(3e-4, NO_CRITIC, ge=0, le=1)
    """The value head has this learning rate."""

    teacher: str | None = setting(None, IN_SEA, SUPERVISED, path=True)
    """Distil this model, which must share the policy's vocabulary. It makes distill the default algorithm."""
    teacher_coef: float = setting(1.0, NO_TEACHER, gt=0)
    """Each token's advantage gains this much for each nat by which the teacher finds it likelier."""

    @field_validator("algorithm")
    @classmethod
    def _names_an_algorithm(cls, name: str) -> str:
        # A user's file is imported only by a run that trains, and not by whatever reads its config.
        if name != "sea" and not is_import_path(name) and not name.endswith(FROM_PYTHON):
            load_algorithm(name)
        return name

    @model_validator(mode="before")
    @classmethod
    def _a_teacher_means_distill(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and settings.get("teacher"):
            return {"algorithm": "distill", **settings}
        return settings

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.algorithm in ALGORITHMS:
            self.check_algorithm(ALGORITHMS[self.algorithm])
        if self.kl_target and not self.kl_coef and self.algorithm != "sea":
            raise ValueError("kl_target adapts kl_coef, which must start above 0")
        if self.minibatches > self.prompts_per_step:
            raise ValueError(
                f"{self.minibatches} minibatches cannot share {self.prompts_per_step} prompts_per_step: "
                "each takes whole groups"
            )
        if self.algorithm == "distill" and not self.teacher:
            raise ValueError("distill learns from another model: name a --teacher")
        return self

    def check_algorithm(self, algorithm: Algorithm) -> None:
        """Raises a ValueError if `algorithm` cannot run with these settings."""
        if self.group_size < 2 and algorithm.needs_groups:
            raise ValueError(
                f"{self.algorithm} compares the samples of a group: group_size must be at least 2"
            )
        if self.gamma != 1 and not algorithm.discounts:
            users = ", ".join(name for name, other in ALGORITHMS.items() if other.discounts)
            raise ValueError(f"{self.algorithm} has no discount: set gamma to 1, or use one of {users}")
