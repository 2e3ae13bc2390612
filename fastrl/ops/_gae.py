"""Advantages and returns."""

from typing import Any

import torch
from torch import Tensor

from fastrl.ops import backends
from fastrl.ops import checks as check
from fastrl.ops._library import define
from fastrl.ops._operands import as_flags, as_floats
from fastrl.reference import gae as reference


def gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
    dones: Tensor | None = None,
    bootstrap: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation over [B, T]: (advantages, returns), unwhitened and without gradient.

    Masked steps are skipped and give 0. `dones` marks the last step of an episode. `bootstrap[B]` is the
    value after the last unmasked step.

        A[t] = r[t] - V[t] + gamma * (V[n] + lam * A[n])    # n is the next unmasked step

    Rewards and `dones` at masked steps are ignored, so put both on a turn's last action. For a truncated
    episode that is packed before another, add gamma times its next value to its last reward.
    """
    check.matrix("rewards", rewards, "[B, T]", check.NUMBERS)
    check.tensor("values", values, check.FLOATS, rewards.shape, beside=rewards)
    return _scan(rewards, values, mask, dones, bootstrap, gamma, lam, backend)


def discounted_returns(
    rewards: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    dones: Tensor | None = None,
    bootstrap: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The discounted sum of each step's reward and those after it. Arguments are as in `gae`."""
    check.matrix("rewards", rewards, "[B, T]", check.NUMBERS)
    return _scan(rewards, None, mask, dones, bootstrap, gamma, 1.0, backend)[0]


def _scan(
    rewards: Tensor,
    values: Tensor | None,
    mask: Tensor | None,
    dones: Tensor | None,
    bootstrap: Tensor | None,
    gamma: float,
    lam: float,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    for name, flags in (("mask", mask), ("dones", dones)):
        if flags is not None:
            check.tensor(name, flags, check.NUMBERS, rewards.shape, beside=rewards)
    if bootstrap is not None:
        check.tensor("bootstrap", bootstrap, check.NUMBERS, rewards.shape[:1], beside=rewards)
    gamma, lam = check.number("gamma", gamma, 0, 1), check.number("lam", lam, 0, 1)
    chosen = backends.choose("gae", backend, rewards)
    with torch.no_grad():
        if chosen == "reference":
            return reference.gae(rewards, values, mask, dones, bootstrap, gamma, lam)
        return _op(rewards, values, mask, dones, bootstrap, gamma, lam, chosen)


def _outputs(rewards: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    advantages = rewards.new_empty(rewards.shape, dtype=torch.float32)
    return advantages, torch.empty_like(advantages)


def _run(
    rewards: Tensor,
    values: Tensor | None,
    mask: Tensor | None,
    dones: Tensor | None,
    bootstrap: Tensor | None,
    gamma: float,
    lam: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    outputs = _outputs(rewards)
    inputs = (as_floats(rewards), as_floats(values), as_flags(mask), as_flags(dones), as_floats(bootstrap))
    backends.kernels(backend).gae(*inputs, *outputs, gamma, lam)
    return outputs


_op = define("gae", _run, _outputs)
