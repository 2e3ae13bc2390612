"""Grouped products, on pairs of a token and an expert that are sorted by expert.

Expert e has the pairs from starts[e] to starts[e + 1]. A matrix has a row for each pair. Given an `order`, it
has a row for each token instead, and pair p belongs to token order[p] // top_k.
"""

import torch
from torch import Tensor

from fastrl.reference.precision import widen


def grouped_product(
    x: Tensor,
    x_order: Tensor | None,
    weight: Tensor,
    starts: Tensor,
    y: Tensor,
    y_order: Tensor | None,
    accumulate: bool,
) -> None:
    runs = _runs(x, x_order, starts)
    result = torch.cat([run @ matrix.T.to(run.dtype) for run, matrix in zip(runs, weight, strict=True)])
    if y_order is not None:
        result = result[y_order.argsort()].unflatten(0, (len(y), -1)).sum(1)
    y.copy_(y + result if accumulate or y_order is not None else result)


def grouped_gradient(
    a: Tensor,
    a_order: Tensor | None,
    b: Tensor,
    b_order: Tensor | None,
    starts: Tensor,
    out: Tensor,
    accumulate: bool,
) -> None:
    for total, left, right in zip(out, _runs(a, a_order, starts), _runs(b, b_order, starts), strict=True):
        total.addmm_(left.T, right, beta=int(accumulate))


def _runs(x: Tensor, order: Tensor | None, starts: Tensor) -> list[Tensor]:
    pairs = x if order is None else x[order // (len(order) // len(x))]
    return list(widen(pairs).split(starts.diff().tolist()))
