"""The built-in losses. Each is a plain function of one micro-batch, for `Learner.forward_backward`."""

from fastrl.learner.losses.policy import policy_gradient_loss
from fastrl.learner.losses.preferences import pairwise_loss, reward_loss
from fastrl.learner.losses.supervised import supervised_loss
from fastrl.learner.losses.value import value_loss

__all__ = ["pairwise_loss", "policy_gradient_loss", "reward_loss", "supervised_loss", "value_loss"]
