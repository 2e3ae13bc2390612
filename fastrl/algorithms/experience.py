"""What an algorithm sees of a batch: rewards and values, by episode, by turn and by token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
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
        """Where each turn begins among its episode's actions."""
        return (self.lengths.cumsum(1) - self.lengths) * self.mask

    @property
    def last(self) -> Tensor:
        return (self.lengths.cumsum(1) - 1) * self.mask


@dataclass(frozen=True)
class Experience:
    """A batch of B episodes with up to L actions each."""

    rewards: Tensor  # [B] float64; NaN where an episode could not be scored
    groups: Tensor  # [B]
    mask: Tensor  # [B, L]: true on the actions of scored episodes
    turns: Turns
    max_tokens: int  # of a turn
    gamma: float = 1.0
    lam: float = 1.0
    penalties: Tensor | None = None  # [B, L]: the KL penalty, for algorithms that take it from the reward
    values: Tensor | None = None  # [B, L]: the critic's, before each action
    bootstrap: Tensor | None = None  # [B]: the critic's, after an episode that was cut short; else 0

    @classmethod
    def of(
        cls, trajectories: Sequence[Trajectory], max_tokens: int, gamma: float = 1.0, lam: float = 1.0
    ) -> "Experience":
        totals = [t.reward for t in trajectories]
        scored = [[] if total is None else t.turns for t, total in zip(trajectories, totals, strict=True)]
        most = max(1, *map(len, scored))
        rewards = [[turn.reward or 0.0 for turn in turns] + [0.0] * (most - len(turns)) for turns in scored]
        lengths = [[turn.end - turn.start for turn in turns] + [0] * (most - len(turns)) for turns in scored]
        turns = Turns(torch.tensor(rewards, dtype=torch.float64), torch.tensor(lengths))
        return cls(
            torch.tensor([math.nan if total is None else total for total in totals], dtype=torch.float64),
            torch.tensor([t.group for t in trajectories]),
            torch.arange(max(1, *(len(t.logprobs) for t in trajectories))) < turns.lengths.sum(1, True),
            turns,
            max_tokens,
            gamma,
            lam,
        )

    def over_tokens(self, per_turn: Tensor) -> Tensor:
        """[B, K] -> [B, L]: every token gets its turn's value."""
        return per_turn.gather(1, self._turn_of_token()) * self.mask

    def at_tokens(self, per_turn: Tensor, where: Tensor) -> Tensor:
        """[B, K] -> [B, L]: each turn's value on one token, `turns.first` or `turns.last`; 0 elsewhere."""
        return per_turn.new_zeros(self.mask.shape).scatter_add(1, where, per_turn * self.turns.mask)

    def turn_sums(self, per_token: Tensor) -> Tensor:
        """[B, L] -> [B, K]"""
        sums = per_token.new_zeros(self.turns.lengths.shape)
        return sums.scatter_add(1, self._turn_of_token(), per_token * self.mask)

    def token_rewards(self) -> Tensor:
        """[B, L]: each turn's reward on its last token, less the KL penalty."""
        rewards = self.at_tokens(self.turns.rewards, self.turns.last)
        return rewards if self.penalties is None else rewards - self.penalties

    def turn_rewards(self) -> Tensor:
        """[B, K]: each turn's reward, less the KL penalty of its tokens."""
        return self.turns.rewards - (0 if self.penalties is None else self.turn_sums(self.penalties))

    def _turn_of_token(self) -> Tensor:
        ends, actions = self.turns.lengths.cumsum(1), torch.arange(self.mask.shape[1])
        turn = torch.searchsorted(ends, actions.expand(self.mask.shape).contiguous(), right=True)
        return turn.clamp(max=ends.shape[1] - 1)
