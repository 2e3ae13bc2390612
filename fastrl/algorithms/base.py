"""What an algorithm is, and the statistics that most of them share."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl.algorithms.experience import Experience
from fastrl.ops.reduction import REDUCTIONS
from fastrl.reference.losses import MAX_LOG_RATIO
from fastrl.types import Surrogate


class Estimate(NamedTuple):
    """What an algorithm with a critic returns. All are [B, L]."""

    advantages: Tensor
    returns: Tensor  # the critic's targets
    valued: Tensor  # true where the critic is trained


@dataclass(frozen=True)
class Algorithm:
    """A rule that turns rewards into advantages, and the settings of the loss that goes with it.

    `advantages` sees the whole batch, also under torchrun. It returns [B] or [B, L], or an `Estimate` if
    there is a `critic`. What it gives an unscored episode is ignored. `reduction`, `clip`, `clip_high` and
    `ratio` are as in `ops.ppo_loss`.
    """

    advantages: Callable[[Experience], Tensor | Estimate]
    reduction: str = "token_mean"
    _: KW_ONLY
    clip: float = 0.2
    clip_high: float | None = None
    ratio: str = "token"
    surrogate: Surrogate | None = None
    """It replaces PPO's objective. Given (logp, old_logp, advantages, clip, clip_high), it returns each
    token's loss and whether that was clipped."""
    old_logprobs: str = "learner"
    """The ratio is measured against the log-probs of the `learner` or the `sampler`."""
    kl_in_reward: bool = False
    """The KL penalty arrives in `Experience.penalties`, and is left out of the loss."""
    needs_groups: bool = True
    """A `group_size` of 1 is refused."""
    needs_rewards: bool = True
    """Episodes that have no reward are skipped."""
    sampling_rounds: int = 1
    """Above 1, groups whose rewards are all equal are replaced, in up to this many rounds."""
    critic: bool = False
    """The model gets a value head."""
    discounts: bool = False
    """The rule reads `gamma`."""

    def __post_init__(self) -> None:
        if not callable(self.advantages):
            raise TypeError(f"advantages must be a function of an Experience, not {self.advantages!r:.80}")
        choices = {
            "reduction": REDUCTIONS,
            "ratio": ("token",) if self.surrogate else ("token", "sequence"),
            "old_logprobs": ("learner", "sampler"),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(allowed)}; not {getattr(self, name)!r}")
        if self.sampling_rounds < 1:
            raise ValueError(f"sampling_rounds must be at least 1, not {self.sampling_rounds}")


def probability_ratio(logp: Tensor, old_logp: Tensor) -> Tensor:
    """Returns the ratio of two probabilities, bounded so that it cannot overflow."""
    return (logp - old_logp).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def whiten(values: Tensor, mask: Tensor, correction: int = 1) -> Tensor:
    """Scales to mean 0 and variance 1 over the whole batch. Equal values give exactly 0."""
    live = values[mask]
    if len(live) < 2 or live.min() == live.max():
        return torch.zeros_like(values)
    return torch.where(mask, (values - live.mean()) / (live.var(correction=correction) + 1e-8).sqrt(), 0.0)


class GroupStats(NamedTuple):
    """Each field has a value for each episode, taken over the scored episodes of its group."""

    centred: Tensor  # its reward less their mean; 0 if it has none
    std: Tensor
    size: Tensor


def group_stats(rewards: Tensor, groups: Tensor) -> GroupStats:
    """Returns each episode's `centred` reward, and the `std` and `size` of its group's scored episodes."""
    index, scored = groups.unique(return_inverse=True)[1], ~rewards.isnan()

    def over_group(values: Tensor, how: str) -> Tensor:
        return torch.zeros_like(rewards).scatter_reduce(0, index, values, how, include_self=False)[index]

    # Measured from the group's best, equal rewards are exactly 0: a rounded mean would leave a remainder.
    gap = torch.where(scored, rewards - over_group(torch.where(scored, rewards, -torch.inf), "amax"), 0.0)
    size = over_group(scored.to(rewards.dtype), "sum")
    centred = torch.where(scored, gap - over_group(gap, "sum") / size.clamp(min=1), 0.0)
    return GroupStats(centred, (over_group(centred.square(), "sum") / (size - 1).clamp(min=1)).sqrt(), size)
