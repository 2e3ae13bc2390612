"""Linear log-probs on the CUDA backend: cuBLAS makes a tile of logits, and a log-prob kernel consumes it."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrl.ops.products import product, without_autocast
from fastrl.reference.logprobs import IGNORED

# 256 MB of float32. Even with 262,144 logits a row that is 256 rows, enough to pay for reading the weights.
TILE_LOGITS = 1 << 26
# Backward knows each row's normaliser, so it cuts the vocabulary too: square tiles move the least memory.
TILE_ROWS = 1 << 13
# A logit's gradient is less than 24 times its row's upstream gradients, and float16 ends at 65,504.
_FLOAT16_PEAK = 2048.0


def forward(
    score: Callable[..., None],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    logp: Tensor,
    entropy: Tensor,
    stats: Tensor,
    scale: float,
    softcap: float,
    with_entropy: bool,
) -> None:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    weight = weight.to(dtype)
    height = max(TILE_LOGITS // len(weight), 1)
    for rows in _cuts(len(hidden), height // 128 * 128 or height):
        states = hidden[rows].to(dtype)
        if softcap:  # it would turn the logits of an infinite state into ordinary numbers
            states = states.nan_to_num(torch.nan, torch.nan, torch.nan)
        per_row = (x[rows] for x in (tokens, logp, entropy, stats))
        score(_logits(states, weight, bias)[None], *per_row, scale, softcap, with_entropy)


def backward(
    differentiate: Callable[..., None],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    entropy: Tensor,
    stats: Tensor,
    grad_logp: Tensor,
    grad_entropy: Tensor | None,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    scale: float,
    softcap: float,
    accumulate: bool = False,
) -> None:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    total = None
    if accumulate and dtype == torch.float16 and grad_weight is not None:  # its gain is undone at the end
        total, grad_weight, accumulate = grad_weight, torch.empty_like(grad_weight), False
    wanted = [grad for grad in (grad_hidden, grad_weight, grad_bias) if grad is not None]
    for grad in wanted:
        if not (accumulate and grad is grad_weight):
            grad.zero_()
    gain = None
    if dtype == torch.float16 and len(hidden):
        gain = _float16_gain(tokens, grad_logp, grad_entropy, scale)
        grad_logp, grad_entropy = grad_logp * gain, None if grad_entropy is None else grad_entropy * gain

    for rows in _cuts(len(hidden), TILE_ROWS):
        # A row that is not finite has a gradient of 0, which would not stop its NaN in the product.
        states = hidden[rows].to(dtype).nan_to_num(0, 0, 0)
        per_row = [x if x is None else x[rows] for x in (tokens, entropy, stats, grad_logp, grad_entropy)]
        width = min(max(TILE_LOGITS // len(states), 1), TILE_LOGITS // weight.shape[1] or 1)
        for columns in _cuts(len(weight), width // 128 * 128 or width):
            weights = weight[columns].to(dtype)
            logits = _logits(states, weights, None if bias is None else bias[columns])
            grad = logits if dtype == torch.float32 else torch.empty_like(logits, dtype=dtype)
            differentiate(logits[None], *per_row, grad, scale, softcap, columns.start, len(weight))
            del logits
            if grad_hidden is not None:
                _product(grad, weights, grad_hidden[rows])
            if grad_weight is not None:
                _product(grad.T, states, grad_weight[columns])
            if grad_bias is not None:
                grad_bias[columns].add_(grad.sum(0, dtype=torch.float32))
            del grad
    if gain is not None:
        for grad in wanted:
            grad.div_(gain)
    if total is not None and grad_weight is not None:
        total += grad_weight


def _cuts(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """a @ b, summed and returned in float32."""
    with without_autocast(a.device):
        return product(*((a.float(), b.float()) if a.is_cpu else (a, b)), torch.float32, total)


def _logits(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = _product(states, weight.T)
    return logits if bias is None else logits.add_(bias)


def _float16_gain(tokens: Tensor, grad_logp: Tensor, grad_entropy: Tensor | None, scale: float) -> Tensor:
    """A factor that lifts the logits' gradients, which are mostly tiny, to the top of float16's range."""
    upstream = grad_logp.abs() if grad_entropy is None else grad_logp.abs() + grad_entropy.abs()
    peak = torch.where(tokens != IGNORED, upstream, 0.0).nan_to_num(0, 0).max() * scale
    return torch.where(peak > 0, _FLOAT16_PEAK / peak.clamp(min=1e-30), 1.0)
