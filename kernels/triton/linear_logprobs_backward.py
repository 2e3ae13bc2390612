"""Gradients of the fused linear log-prob.

Logits are recomputed one panel at a time and turned into their gradient before they leave the registers. Two
products then consume the panel. That is three products in all, and no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrl_triton.launch import cdiv, launch
from fastrl_triton.linear_logprobs import logits_tile
from fastrl_triton.matmul import locate_tile, matmul, tiling
from fastrl_triton.numerics import narrow
from fastrl_triton.softmax import cap_of, load_row, logit_gradient

# A square panel keeps both products deep, so that re-reading their float32 sums costs little.
PANEL_BYTES = 128 << 20
PANEL_ROWS = 8192


@triton.jit(do_not_specialize=["count"])
def _panel_kernel(
    hidden, hidden_strides, weight, weight_strides, bias, tokens, entropy, stats, grad_logp, grad_entropy,
    panel, panel_stride, column_sums, count, vocab, width, first, span, scale, cap,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row_tile, column_tile = locate_tile(tl.cdiv(count, BLOCK_M), tl.cdiv(span, BLOCK_N))
    rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    places = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = first + places
    x = logits_tile(
        hidden, hidden_strides, weight, weight_strides, bias, rows, count, columns, vocab, width, cap, BLOCK_K
    )
    row = tl.minimum(rows, count - 1)[:, None]
    live, terms = load_row(tokens, entropy, stats, grad_logp, grad_entropy, row, vocab)
    grad = logit_gradient(x, columns[None, :], terms, scale, cap, grad_entropy is not None)
    grad = tl.where(live & (rows[:, None] < count), grad, 0.0)
    panel += rows.to(tl.int64)[:, None] * panel_stride + places[None, :]
    tl.store(panel, narrow(grad, panel.dtype.element_ty), (rows[:, None] < count) & (places[None, :] < span))
    if column_sums is not None:
        tl.store(column_sums + row_tile * span + places, tl.sum(grad, 0), places < span)


def linear_logprobs_backward(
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
    total_rows, (vocab, width) = hidden.shape[0], weight.shape
    if grad_bias is not None:
        grad_bias.zero_()
    if total_rows == 0:
        if grad_weight is not None and not accumulate:
            grad_weight.zero_()
        return

    # Gradients of logits underflow in float16. TF32 has its precision and float32's range.
    dtype = torch.bfloat16 if hidden.dtype == weight.dtype == torch.bfloat16 else torch.float32
    tf32 = hidden.dtype == weight.dtype == torch.float16
    tile = tiling(hidden, weight)
    height = 16 * cdiv(total_rows, 16 * cdiv(total_rows, PANEL_ROWS))  # even shares that stay aligned
    # Whole tiles only: an odd vocabulary's ragged end, which cannot use vector loads, gets its own panel.
    breadth = (
        max(1, min(PANEL_BYTES // (height * dtype.itemsize), vocab) // tile["BLOCK_N"]) * tile["BLOCK_N"]
    )
    scratch = hidden.new_empty((height, breadth), dtype=dtype)
    bias = None if bias is None else bias.contiguous()

    for top in range(0, total_rows, height):
        rows = slice(top, top + height)
        # Such rows have no gradient, but 0 * NaN would still reach that of the weight.
        states = hidden[rows] if grad_weight is None else hidden[rows].nan_to_num(0.0, 0.0, 0.0)
        count, row_tiles = len(states), cdiv(len(states), tile["BLOCK_M"])
        layer = (states, states.stride(), weight, weight.stride()[::-1], bias)
        per_row = [x if x is None else x[rows] for x in (tokens, entropy, stats, grad_logp, grad_entropy)]
        for first in range(0, vocab, breadth):
            span = min(breadth, vocab - first)
            columns, panel = slice(first, first + span), scratch[:count, :span]
            sums = None if grad_bias is None else grad_bias.new_empty((row_tiles, span))
            args = (panel, breadth, sums, count, vocab, width, first, span, scale, cap_of(scale, softcap))
            launch(_panel_kernel, (row_tiles * cdiv(span, tile["BLOCK_N"]),), *layer, *per_row, *args, **tile)
            if grad_hidden is not None:
                matmul(panel, weight[columns], grad_hidden[rows], first > 0, tf32)
            if grad_weight is not None:
                matmul(panel.T, states, grad_weight[columns], accumulate or top > 0, tf32)
            if grad_bias is not None and sums is not None:
                grad_bias[columns] += sums.sum(0)
