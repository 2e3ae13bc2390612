"""Fast, differentiable ops for RL on language models. docs/ops.md is the reference."""

from fastrl.ops._gae import discounted_returns, gae
from fastrl.ops._linear_logprobs import linear_logprobs, linear_logprobs_and_entropy
from fastrl.ops._logprobs import logprobs, logprobs_and_entropy
from fastrl.ops._losses import PolicyLoss, ValueLoss, ppo_loss, value_loss
from fastrl.ops._sample import sample

__all__ = [
    "PolicyLoss",
    "ValueLoss",
    "discounted_returns",
    "gae",
    "linear_logprobs",
    "linear_logprobs_and_entropy",
    "logprobs",
    "logprobs_and_entropy",
    "ppo_loss",
    "sample",
    "value_loss",
]
