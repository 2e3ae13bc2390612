"""The critic's loss."""

from torch import Tensor

from fastrl import ops
from fastrl.learner.outputs import Outputs


def value_loss(
    out: Outputs,
    old_values: Tensor,
    returns: Tensor,
    valued: Tensor | None = None,
    *,
    clip: float = 0.2,
    normalizer: float | None = None,
) -> Tensor:
    """Returns PPO's clipped squared error of `out.values`, where `valued` is true or else at every action.

    It is divided by `normalizer`, which by default counts all actions of the batch.
    """
    mask = out.mask if valued is None else valued
    count = out.total_actions if normalizer is None else normalizer
    return ops.value_loss(out.values, old_values, returns, mask, clip=clip, normalizer=count).loss
