"""TorchRL's generalised advantage estimation on fastrl's kernels."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchrl.objectives.value import advantages, functional

from fastrl import ops
from fastrl.integrations._peers import agrees, compare, examples

_SCANS = ("generalized_advantage_estimate", "vec_generalized_advantage_estimate")


def generalized_advantage_estimate(
    gamma: float | Tensor,
    lmbda: float | Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """(advantage, value_target), differentiable, from tensors of one shape: [*B, T, F] by default.

    `terminated` cuts the bootstrap and `done` the trace.
    """
    terminated = done if terminated is None else terminated
    tensors = (state_value, next_state_value, reward, done, terminated)
    if not (_is_constant(gamma) and _is_constant(lmbda)):
        _warn_of_fallback()
        return functional.generalized_advantage_estimate(gamma, lmbda, *tensors, time_dim=time_dim)
    if any(tensor.shape != reward.shape for tensor in tensors):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise RuntimeError(f"the values, reward, done and terminated must share one shape, but have {shapes}")
    if not -reward.dim() <= time_dim < reward.dim():
        raise RuntimeError(f"time_dim is {time_dim}, but the tensors have shape {list(reward.shape)}")

    # The next values are arbitrary, not the values shifted by a step, so the kernel gets the TD errors.
    wide = torch.promote_types(next_state_value.dtype, torch.float32)
    future = next_state_value.to(wide).masked_fill(terminated, 0)
    errors = torch.add(reward.to(wide) - state_value, future, alpha=float(gamma)).movedim(time_dim, -1)
    rows = (errors.shape[:-1].numel(), errors.shape[-1])
    ends = done.movedim(time_dim, -1).reshape(rows)
    advantage = _DiscountedSum.apply(errors.reshape(rows), ends, float(gamma) * float(lmbda))
    advantage = advantage.view(errors.shape).movedim(-1, time_dim).to(next_state_value.dtype).contiguous()
    return advantage, advantage + state_value


def _is_constant(factor: float | Tensor) -> bool:
    if isinstance(factor, Tensor) and (factor.numel() != 1 or factor.requires_grad):
        return False
    return 0 <= float(factor) <= 1


@functools.cache
def _warn_of_fallback() -> None:
    message = "GAE falls back to TorchRL's loop: gamma or lmbda varies, needs a gradient or is outside [0, 1]"
    warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=3)


class _DiscountedSum(torch.autograd.Function):
    """`ops.discounted_returns` with its gradient, which is the same sum run the other way in time."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, ends: Tensor, discount: float) -> Tensor:
        ctx.save_for_backward(ends)
        ctx.discount = discount
        return ops.discounted_returns(terms, gamma=discount, dones=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        starts = ctx.saved_tensors[0].roll(1, 1)
        return _DiscountedSum.apply(grad.flip(1), starts.flip(1), ctx.discount).flip(1), None, None


@functools.cache
def _agrees() -> bool:
    def check() -> None:
        values, following, rewards, ends = examples(3, 9, 1, count=4)
        inputs = {"state_value": values, "next_state_value": following, "reward": rewards}
        call = inputs | {"gamma": 0.9, "lmbda": 0.8, "done": ends > 0.5, "terminated": ends > 1}
        for name in _SCANS:
            compare(generalized_advantage_estimate, getattr(advantages, name), [call])

    return agrees("torchrl", "GAE", check)


@contextlib.contextmanager
def _on_our_kernels() -> Iterator[None]:
    """TorchRL's estimator has no hook for the scan: it finds it among its module's globals."""
    names = _SCANS if _agrees() else ()
    vars(advantages).update(dict.fromkeys(names, generalized_advantage_estimate))
    try:
        yield
    finally:
        vars(advantages).update({name: getattr(functional, name) for name in names})


class GAE(advantages.GAE):
    """TorchRL's GAE module, with the same arguments and keys. `vectorized` makes no difference."""

    forward = _on_our_kernels()(advantages.GAE.forward)
    value_estimate = _on_our_kernels()(advantages.GAE.value_estimate)
