"""What an algorithm sees of a batch: rewards and values, by episode, by turn and by token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl.types import Trajectory


class Turns(NamedTuple):
    """Up to K turns of each episode, as [B, K]. Those of an unscored episode have length 0."""

    rewards: Tensor  # float64; 0 where a turn has none
    lengths: Tensor

    @property
    def mask(self) -> Tensor:
        return self.lengths > 0

    @property
    def first(self) -> Tensor:
        """Gives where each turn begins among its episode's actions."""
        return (self.lengths.cumsum(1) - self.lengths) * self.mask

    @property
    def last(self) -> Tensor:
        return (self.lengths.cumsum(1) - 1) * self.mask


@dataclass(frozen=True)
class Experience:
    """A batch of B episodes with up to L actions each."""

    rewards: Tensor
    """[B], in float64. A reward is NaN where the episode could not be scored."""
    groups: Tensor
    """[B]: the group of each episode."""
    mask: Tensor
    """[B, L]: true on the actions of scored episodes."""
    turns: Turns
    """It holds the `rewards`, `lengths` and `mask` of up to K turns, each as [B, K]."""
    max_tokens: int
    """A turn has at most this many tokens."""
    gamma: float = 1.0
    lam: float = 1.0
    penalties: Tensor | None = None
    """[B, L]: the KL penalty, for algorithms that take it from the reward."""
    values: Tensor | None = None
    """[B, L]: the critic's estimate before each action."""
    bootstrap: Tensor | None = None
    """[B]: the critic's estimate after an episode that was cut short, and otherwise 0."""
    components: Mapping[str, Tensor] = field(default_factory=dict)
    """Each reward's unweighted [B] by name, with NaN where it is missing."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """The components have these weights in `rewards`."""
    trajectories: Sequence[Trajectory] = ()

    @classmethod
    def of(
        cls,
        trajectories: Sequence[Trajectory],
        max_tokens: int,
        gamma: float = 1.0,
        lam: float = 1.0,
        reward_weights: Sequence[float] | None = None,
    ) -> "Experience":
        """`reward_weights` are those with which the reward functions were added up, in their order."""
        totals = [t.reward for t in trajectories]
        scored = [[] if total is None else t.turns for t, total in zip(trajectories, totals, strict=True)]
        most = max(1, *map(len, scored))
        rewards = [[turn.reward or 0.0 for turn in turns] + [0.0] * (most - len(turns)) for turns in scored]
        lengths = [[turn.end - turn.start for turn in turns] + [0] * (most - len(turns)) for turns in scored]
        turns = Turns(torch.tensor(rewards, dtype=torch.float64), torch.tensor(lengths))
        parts = [
            {} if total is None else _components(t) for t, total in zip(trajectories, totals, strict=True)
        ]
        names = dict.fromkeys(name for part in parts for name in part)
        functions = next((t.info["rewards"] for t in trajectories if "rewards" in t.info), ())
        return cls(
            _with_nans(totals),
            torch.tensor([t.group for t in trajectories]),
            torch.arange(max(1, *(len(t.logprobs) for t in trajectories))) < turns.lengths.sum(1, True),
            turns,
            max_tokens,
            gamma,
            lam,
            components={name: _with_nans([part.get(name) for part in parts]) for name in names},
            weights=dict.fromkeys(names, 1.0) | dict(zip(functions, reward_weights or (), strict=False)),
            trajectories=trajectories,
        )

    def over_tokens(self, per_turn: Tensor) -> Tensor:
        """Spreads [B, K] over [B, L], so that every token gets its turn's value."""
        return per_turn.gather(1, self._turn_of_token()) * self.mask

    def at_tokens(self, per_turn: Tensor, where: Tensor) -> Tensor:
        """Returns [B, L] zeros, but for each turn's value at `where`: `turns.first` or `turns.last`."""
        return per_turn.new_zeros(self.mask.shape).scatter_add(1, where, per_turn * self.turns.mask)

    def turn_sums(self, per_token: Tensor) -> Tensor:
        """Adds up [B, L] within each turn, which gives [B, K]."""
        sums = per_token.new_zeros(self.turns.lengths.shape)
        return sums.scatter_add(1, self._turn_of_token(), per_token * self.mask)

    def token_rewards(self) -> Tensor:
        """Returns [B, L] with each turn's reward on its last token, less the KL penalty."""
        rewards = self.at_tokens(self.turns.rewards, self.turns.last)
        return rewards if self.penalties is None else rewards - self.penalties

    def turn_rewards(self) -> Tensor:
        """Returns [B, K] with each turn's reward, less the KL penalty of its tokens."""
        return self.turns.rewards - (0 if self.penalties is None else self.turn_sums(self.penalties))

    def _turn_of_token(self) -> Tensor:
        ends, actions = self.turns.lengths.cumsum(1), torch.arange(self.mask.shape[1])
        turn = torch.searchsorted(ends, actions.expand(self.mask.shape).contiguous(), right=True)
        return turn.clamp(max=ends.shape[1] - 1)


def _components(trajectory: Trajectory) -> dict[str, float | None]:
    """Returns what each reward function, the environment and the judge paid."""
    info = trajectory.info
    if "rewards" not in info:  # then no record keeps the environment's pay apart from the judge's
        return {"reward": trajectory.reward}
    return {**info["rewards"], **{key: info[key] for key in ("env_reward", "preference") if key in info}}


def _with_nans(values: Sequence[float | None]) -> Tensor:
    return torch.tensor([math.nan if value is None else value for value in values], dtype=torch.float64)
