"""PPO with turn-level GAE: a whole reply is one action, and the critic is read once, before it."""

from dataclasses import replace

from torch import Tensor

from fastrl import ops
from fastrl.algorithms import ppo
from fastrl.algorithms.base import Estimate, whiten
from fastrl.algorithms.experience import Experience


def turn_gae(batch: Experience) -> tuple[Tensor, Tensor]:
    """Returns [B, K] advantages and returns."""
    assert batch.values is not None
    return ops.gae(
        batch.turn_rewards().float(),
        batch.values.gather(1, batch.turns.first),
        batch.turns.mask,
        gamma=batch.gamma,
        lam=batch.lam,
        bootstrap=batch.bootstrap,
    )


def by_token(batch: Experience, advantages: Tensor, returns: Tensor) -> Estimate:
    turns = batch.turns
    return Estimate(
        batch.over_tokens(whiten(advantages, turns.mask)),
        batch.at_tokens(returns, turns.first),
        batch.at_tokens(turns.lengths, turns.first) > 0,
    )


ALGORITHM = replace(ppo.ALGORITHM, advantages=lambda batch: by_token(batch, *turn_gae(batch)))
