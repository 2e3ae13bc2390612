"""Attention's online softmax over one block of keys after another. Scores are in base 2."""

import math

import triton
import triton.language as tl

from fastrl_triton.numerics import INF, LOWEST, dot, narrow


def score_rate(head_size: int) -> float:
    return head_size**-0.5 / math.log(2)


@triton.jit
def load_vectors(starts, inside, D: tl.constexpr, BLOCK_D: tl.constexpr):
    """[len(starts), BLOCK_D], with zeros for the rows not `inside` and beyond D."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = inside[:, None] if D == BLOCK_D else inside[:, None] & (dims < D)
    return tl.load(starts[:, None] + dims, mask, other=0.0)


@triton.jit
def store_vectors(starts, vectors, inside, D: tl.constexpr):
    dims = tl.arange(0, vectors.shape[1])[None, :]
    tl.store(starts[:, None] + dims, narrow(vectors, starts.dtype.element_ty), inside[:, None] & (dims < D))


@triton.jit
def begin(q):
    """For each query: the highest score, the sum of weights under it, and the weighted sum of values."""
    top = tl.full((q.shape[0],), LOWEST, tl.float32)
    return top, tl.full((q.shape[0],), 0.0, tl.float32), tl.full(q.shape, 0.0, tl.float32)


@triton.jit
def absorb(top, total, acc, q, k, v, sees, rate):
    scores = tl.where(sees, dot(q, tl.trans(k)), -INF)
    new_top = tl.maximum(top, tl.max(scores, 1) * rate)
    weights = tl.exp2(scores * rate - new_top[:, None])
    decay = tl.exp2(top - new_top)
    return new_top, total * decay + tl.sum(weights, 1), dot(narrow(weights, v.dtype), v, acc * decay[:, None])


@triton.jit
def finish(top, total, acc):
    """The output and the log-sum-exp: zeros and -inf for a query that saw nothing."""
    return acc * tl.where(total == 0, 0.0, 1 / total)[:, None], top + tl.log2(total)
