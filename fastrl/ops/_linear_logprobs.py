"""Log-probabilities straight from hidden states, one tile of logits at a time."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastrl.ops import backends, buffers
from fastrl.ops import checks as check
from fastrl.ops._library import define
from fastrl.reference import logprobs as reference

_REFERENCE_TILE = 1 << 24  # logits


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """`logprobs` of hidden[..., H] @ weight[V, H].T + bias, without ever holding those logits.

    Logits are multiplied by `logit_scale`, then capped to softcap * tanh(x / softcap), then tempered.
    """
    return _score(hidden, weight, tokens, bias, temperature, logit_scale, softcap, False, backend)[0]


def linear_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_logprobs`, and each row's entropy in nats. Both are differentiable."""
    return _score(hidden, weight, tokens, bias, temperature, logit_scale, softcap, True, backend)


def _score(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    bias: Tensor | None,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    with_entropy: bool,
    backend: str | None,
) -> Any:
    check.matrix("weight", weight, "[V, H]")
    vocab, width = weight.shape
    if vocab == 0 or width == 0:
        raise ValueError(f"weight has shape {[vocab, width]}; expected [V, H] with both at least 1")
    check.tensor("hidden", hidden, check.FLOATS, beside=weight)
    check.tensor("hidden", hidden, check.FLOATS, (*hidden.shape[:-1], width))
    check.tensor("tokens", tokens, check.INTEGERS, hidden.shape[:-1], beside=weight)
    if bias is not None:
        check.tensor("bias", bias, check.FLOATS, (vocab,), beside=weight)
    coldness = check.inverse_temperature(temperature)
    scale = coldness * check.number("logit_scale", logit_scale, 0, 1e6, above=True)
    cap = 0.0 if softcap is None else coldness * check.number("softcap", softcap, 0, 1e6, above=True)

    chosen = backends.choose("linear_logprobs", backend, hidden, weight, bias)
    inputs = (hidden.reshape(-1, width), weight, bias, tokens.long().reshape(-1), scale, cap, with_entropy)
    outputs = _reference_in_tiles(*inputs) if chosen == "reference" else _forward_op(*inputs, chosen)
    return tuple(x.view(tokens.shape) for x in outputs[: 1 + with_entropy])


def _reference_in_tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, *settings: Any
) -> list[Tensor]:
    if not torch.compiler.is_compiling():
        check.token_ids(tokens, len(weight))
    rows = math.ceil(_REFERENCE_TILE / len(weight))
    tiles = [
        checkpoint(reference.linear_logprobs, h, weight, bias, t, *settings, use_reentrant=False)
        for h, t in zip(hidden.split(rows), tokens.split(rows), strict=True)
    ]
    return [torch.cat(parts) for parts in zip(*tiles, strict=True) if parts[0] is not None]


def _outputs(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    logp = hidden.new_empty(hidden.shape[0], dtype=torch.float32)
    return logp, torch.empty_like(logp), logp.new_empty((hidden.shape[0], 2))


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    scale: float,
    softcap: float,
    with_entropy: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    check.token_ids(tokens, len(weight))
    outputs = _outputs(hidden)
    run = backends.kernels(backend).linear_logprobs_forward
    run(hidden, weight, bias, tokens.contiguous(), *outputs, scale, softcap, with_entropy)
    return outputs


def _gradient_buffers(hidden: Tensor, weight: Tensor, needed: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    a, b, c = (
        buffers.empty(hidden, shape if wanted else (0,), torch.float32)
        for shape, wanted in zip(shapes, needed, strict=True)
    )
    return a, b, c


def _gradients(
    hidden: Tensor,
    weight: Tensor,
    needed: list[bool],
    bias: Tensor | None,
    tokens: Tensor,
    entropy: Tensor,
    stats: Tensor,
    grad_logp: Tensor,
    grad_entropy: Tensor | None,
    scale: float,
    softcap: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    grads = _gradient_buffers(hidden, weight, needed)
    per_row = (x if x is None else x.contiguous() for x in (tokens, entropy, stats, grad_logp, grad_entropy))
    wanted = (grad if need else None for grad, need in zip(grads, needed, strict=True))
    backends.kernels(backend).linear_logprobs_backward(
        hidden, weight, bias, *per_row, *wanted, scale, softcap
    )
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.scale, ctx.softcap, ctx.with_entropy, ctx.backend = inputs
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(output[2])


def _backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    hidden, weight, *saved = ctx.saved_tensors
    needed = list(ctx.needs_input_grad[:3])
    upstream = (grad_logp, grad_entropy if ctx.with_entropy else None)
    grads = _gradients_op(hidden, weight, needed, *saved, *upstream, ctx.scale, ctx.softcap, ctx.backend)
    return *(grad if need else None for grad, need in zip(grads, needed, strict=True)), *[None] * 5


_forward_op = define("linear_logprobs", _forward, _outputs, _save, _backward)
_gradients_op = define("linear_logprobs_backward", _gradients, lambda *args: _gradient_buffers(*args[:3]))
