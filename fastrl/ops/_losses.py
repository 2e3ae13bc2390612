"""PPO's clipped policy and value losses.

Kernels return each row's summed loss along with its gradient, so backward is one multiplication.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl.ops import backends
from fastrl.ops import checks as check
from fastrl.ops._library import define
from fastrl.ops._operands import as_flags, as_floats
from fastrl.ops.reduction import reduce_rows
from fastrl.reference import losses as reference

_KL_ESTIMATORS = {"k1": 1, "k2": 2, "k3": 3}


class PolicyLoss(NamedTuple):
    """The loss, and means over the unmasked tokens of the call."""

    loss: Tensor
    clip_fraction: Tensor
    """This share of the tokens has a clipped term that is strictly the larger."""
    approx_kl: Tensor
    """It is the mean of `old_logp - logp`."""
    dual_clip_fraction: Tensor
    ref_kl: Tensor
    """It is the mean KL estimate, also when `kl_coef` is 0, and 0 without `ref_logp`."""


class ValueLoss(NamedTuple):
    loss: Tensor
    clip_fraction: Tensor


def ppo_loss(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor | None = None,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    ref_logp: Tensor | None = None,
    kl_coef: float = 0.0,
    kl_estimator: str = "k3",
    weights: Tensor | None = None,
    ratio: str = "token",
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    max_length: int | None = None,
    backend: str | None = None,
) -> PolicyLoss:
    """The clipped surrogate loss over [B, T], differentiable in `logp`.

    `advantages` and `weights` are [B, T] or [B]. `normalizer` replaces the denominator of `reduction`: pass
    that of the whole batch, and micro-batch losses add up to the whole batch's.

        r = exp(clamp(logp - old_logp, -20, 20))
        l = max(-A r, -A clamp(r, 1 - clip, 1 + clip_high))    # clip_high defaults to clip
        l = min(l, -A dual_clip)                               # where A < 0
        l = weights * l + kl_coef * kl

    With d = logp - ref_logp, `kl_estimator` is `k1` (d), `k2` (d² / 2) or `k3` (exp(-d) - 1 + d).
    `ratio="sequence"` gives each token its row's mean log-ratio, as in GSPO. The `reduction` is `token_mean`,
    `sequence_mean`, `sequence_sum` or `constant`, which divides by sequences times `max_length`. A row that
    is wholly masked is not a sequence.
    """
    check.matrix("logp", logp, "[B, T]")
    old_logp = _per_token("old_logp", old_logp, logp)
    advantages = _per_token_or_row("advantages", advantages, logp)
    mask = None if mask is None else _per_token("mask", mask, logp)
    ref_logp = None if ref_logp is None else _per_token("ref_logp", ref_logp, logp)
    weights = None if weights is None else _per_token_or_row("weights", weights, logp)
    if not isinstance(kl_estimator, str) or kl_estimator not in _KL_ESTIMATORS:
        raise ValueError(f"kl_estimator must be 'k1', 'k2' or 'k3', not {kl_estimator!r}")
    if ratio not in ("token", "sequence"):
        raise ValueError(f"ratio must be 'token' or 'sequence', not {ratio!r}")
    kl_coef = check.number("kl_coef", kl_coef, 0, 1e30)
    if kl_coef and ref_logp is None:
        raise ValueError(f"kl_coef is {kl_coef}, but there is no ref_logp to measure the KL against")
    clip = check.number("clip", clip, 0)
    settings = (
        clip,
        clip if clip_high is None else check.number("clip_high", clip_high, 0),
        0.0
        if dual_clip is None or dual_clip == math.inf
        else check.number("dual_clip", dual_clip, 1, 1e30, above=True),
        kl_coef,
        _KL_ESTIMATORS[kl_estimator],
        ratio == "sequence",
    )
    inputs = (logp, old_logp, advantages, mask, ref_logp, weights, *settings)
    chosen = backends.choose("ppo_loss", backend, logp)
    loss, counts = (
        reference.policy_loss(*inputs) if chosen == "reference" else _policy_op(*inputs, chosen)[:2]
    )
    loss, clipped, dual_clipped, drift, kl = reduce_rows(loss, counts, reduction, normalizer, max_length)
    return PolicyLoss(loss, clipped, drift, dual_clipped, kl)


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor | None = None,
    *,
    clip: float = 0.2,
    reduction: str = "token_mean",
    normalizer: float | Tensor | None = None,
    max_length: int | None = None,
    backend: str | None = None,
) -> ValueLoss:
    """Half the larger squared error of `values` [B, T] and of `values` held within `clip` of `old_values`."""
    check.matrix("values", values, "[B, T]")
    inputs = (
        values,
        _per_token("old_values", old_values, values),
        _per_token("returns", returns, values),
        None if mask is None else _per_token("mask", mask, values),
        check.number("clip", clip, 0),
    )
    chosen = backends.choose("value_loss", backend, values)
    loss, counts = reference.value_loss(*inputs) if chosen == "reference" else _value_op(*inputs, chosen)[:2]
    return ValueLoss(*reduce_rows(loss, counts, reduction, normalizer, max_length))


def _per_token(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    check.tensor(name, tensor, check.NUMBERS, like.shape, beside=like)
    return tensor.detach() if tensor.requires_grad else tensor


def _per_token_or_row(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    check.tensor(name, tensor, check.NUMBERS, like.shape, like.shape[:1], (len(like), 1), beside=like)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor[:, None] if tensor.dim() == 1 else tensor


def _outputs(like: Tensor, counts: int) -> tuple[Tensor, Tensor, Tensor]:
    grad = like.new_empty(like.shape, dtype=torch.float32)
    return grad.new_empty(like.shape[0]), grad.new_empty((like.shape[0], counts)), grad


def _policy(
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor | None,
    ref_logp: Tensor | None,
    weights: Tensor | None,
    clip_low: float,
    clip_high: float,
    dual_clip: float,
    kl_coef: float,
    kl_estimator: int,
    sequence_ratio: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _outputs(logp, 5)
    floats = map(as_floats, (logp, old_logp, advantages, ref_logp, weights))
    settings = (clip_low, clip_high, dual_clip, kl_coef, kl_estimator, sequence_ratio)
    backends.kernels(backend).policy_loss(*floats, as_flags(mask), *outputs, *settings)
    return outputs


def _value(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor | None, clip: float, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _outputs(values, 2)
    floats = map(as_floats, (values, old_values, returns))
    backends.kernels(backend).value_loss(*floats, as_flags(mask), *outputs, clip)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.constants = len(inputs) - 1
    ctx.save_for_backward(output[2])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_loss: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    return ctx.saved_tensors[0] * grad_loss[:, None], *[None] * ctx.constants


_policy_op = define("policy_loss", _policy, lambda logp, *_: _outputs(logp, 5), _save, _backward)
_value_op = define("value_loss", _value, lambda values, *_: _outputs(values, 2), _save, _backward)
