"""MTPO: a judge pays whole conversations, and a critic hands the credit down to single turns.

The loss of a turn is -A log pi(reply) + kl_coef KL(pi || reference), where A charges for the KL of later
turns only. Both terms are given as advantages, so that normalising scales them alike: were A alone
normalised, the equilibrium would depend on the spread of the batch.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fastrl.algorithms import turn_ppo
from fastrl.algorithms.base import Estimate
from fastrl.algorithms.experience import Experience


def estimate(batch: Experience) -> Estimate:
    penalties = torch.zeros(batch.mask.shape) if batch.penalties is None else batch.penalties
    advantages, returns = turn_ppo.turn_gae(batch)  # the critic's target has the KL from this turn on
    advantages = advantages + batch.turn_sums(penalties)
    live = advantages[batch.turns.mask]
    centred = batch.over_tokens(advantages - live.sum() / max(1, len(live)))
    spread = (live.var() + 1e-8).sqrt() if len(live.unique()) > 1 else 1.0
    targets = turn_ppo.by_token(batch, advantages, returns)
    return targets._replace(advantages=(centred - _to_end_of_turn(batch, penalties)) / spread)


def _to_end_of_turn(batch: Experience, penalties: Tensor) -> Tensor:
    """As the weight of each token's log-prob, this sum gives the gradient of the whole reply's KL."""
    so_far = penalties.double().cumsum(1)
    return (batch.over_tokens(so_far.gather(1, batch.turns.last)) - so_far + penalties) * batch.mask


ALGORITHM = replace(turn_ppo.ALGORITHM, advantages=estimate, needs_groups=True, discounts=False)
