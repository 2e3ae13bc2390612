"""Log-probabilities and entropy from logits."""

from typing import Any

import torch
from torch import Tensor

from fastrl.ops import backends, buffers
from fastrl.ops import checks as check
from fastrl.ops._library import define
from fastrl.reference import logprobs as reference


def logprobs(
    logits: Tensor, tokens: Tensor, *, temperature: float = 1.0, backend: str | None = None
) -> Tensor:
    """log softmax(logits[..., V] / temperature) at tokens[...], in float32. Token -100 gives 0.

    Tokens are not shifted. Any other token outside [0, V) raises on a CPU, and gives NaN on a GPU. A logit of
    -inf has probability 0. A row with NaN, +inf or only -inf gives NaN for that row alone.
    """
    return _score(logits, tokens, temperature, False, backend)[0]


def logprobs_and_entropy(
    logits: Tensor, tokens: Tensor, *, temperature: float = 1.0, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """`logprobs`, and each row's entropy in nats from the same pass. Both are differentiable.

    The backward pass reads the entropy that was returned, so do not change it in place.
    """
    return _score(logits, tokens, temperature, True, backend)


def _score(
    logits: Tensor, tokens: Tensor, temperature: float, with_entropy: bool, backend: str | None
) -> Any:
    check.tensor("logits", logits, check.FLOATS)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {list(logits.shape)}; expected [..., V] with V at least 1")
    check.tensor("tokens", tokens, check.INTEGERS, logits.shape[:-1], beside=logits)
    scale = check.inverse_temperature(temperature)
    chosen = backends.choose("logprobs", backend, logits)
    tokens = tokens.long()
    if chosen == "reference":
        if not torch.compiler.is_compiling():
            check.token_ids(tokens, logits.shape[-1])
        return reference.logprobs(logits, tokens, scale, 0.0, with_entropy)
    return _forward_op(logits, tokens, scale, with_entropy, chosen)[:2]


def _slabs(logits: Tensor, *per_row: Any) -> list[tuple[Any, ...]]:
    """Kernels take logits [A, B, V] with any strides: cuts other ranks into such views, without a copy."""
    rank = logits.dim()
    if rank > 3 and logits.is_contiguous():
        return [tuple(x if x is None else x.flatten(0, rank - 3) for x in (logits, *per_row))]
    if rank > 3:
        parts = (_slabs(logits[i], *(x if x is None else x[i] for x in per_row)) for i in range(len(logits)))
        return [slab for part in parts for slab in part]
    return [(logits if rank == 3 else logits[(None,) * (3 - rank)], *per_row)]


def _outputs(logits: Tensor, tokens: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    logp = logits.new_empty(tokens.shape, dtype=torch.float32)
    return logp, torch.empty_like(logp), logp.new_empty((*tokens.shape, 2))


def _forward(
    logits: Tensor, tokens: Tensor, scale: float, with_entropy: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    check.token_ids(tokens, logits.shape[-1])
    outputs = _outputs(logits, tokens)
    for slab in _slabs(logits, tokens.contiguous(), *outputs):
        backends.kernels(backend).logprobs_forward(*slab, scale, 0.0, with_entropy)
    return outputs


def _gradient(
    logits: Tensor,
    tokens: Tensor,
    entropy: Tensor,
    stats: Tensor,
    grad_logp: Tensor,
    grad_entropy: Tensor | None,
    scale: float,
    backend: str,
) -> Tensor:
    grad = buffers.empty(logits, logits.shape, logits.dtype)
    per_row = (x if x is None else x.contiguous() for x in (tokens, entropy, stats, grad_logp, grad_entropy))
    for slab in _slabs(logits, *per_row, grad):
        backends.kernels(backend).logprobs_backward(*slab, scale, 0.0)
    return grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, tokens, ctx.scale, ctx.with_entropy, ctx.backend = inputs
    ctx.save_for_backward(logits, tokens, *output[1:])
    ctx.mark_non_differentiable(output[2])


def _backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    upstream = (grad_logp, grad_entropy if ctx.with_entropy else None)
    return _gradient_op(*ctx.saved_tensors, *upstream, ctx.scale, ctx.backend), None, None, None, None


_forward_op = define("logprobs", _forward, _outputs, _save, _backward)
_gradient_op = define("logprobs_backward", _gradient, lambda logits, *_: logits.new_empty(logits.shape))
