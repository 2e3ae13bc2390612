"""Imitation."""

from torch import Tensor

from fastrl.learner.outputs import Outputs


def supervised_loss(out: Outputs) -> Tensor:
    """Returns this micro-batch's part of the mean negative log-probability of all actions."""
    return -out.logp.sum() / out.total_actions
