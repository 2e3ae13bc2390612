"""PPO with token-level GAE. Observations are not steps: credit passes over them undiscounted."""

from fastrl import ops
from fastrl.algorithms.base import Algorithm, Estimate, whiten
from fastrl.algorithms.experience import Experience


def estimate(batch: Experience) -> Estimate:
    assert batch.values is not None
    advantages, returns = ops.gae(
        batch.token_rewards().float(),
        batch.values,
        batch.mask,
        gamma=batch.gamma,
        lam=batch.lam,
        bootstrap=batch.bootstrap,
    )
    return Estimate(whiten(advantages, batch.mask), returns, batch.mask)


ALGORITHM = Algorithm(
    estimate, "token_mean", kl_in_reward=True, needs_groups=False, critic=True, discounts=True
)
