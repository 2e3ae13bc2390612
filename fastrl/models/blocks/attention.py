"""Attention over the packed tree."""

import torch
from torch import Tensor

from fastrl.models.blocks.work import Work
from fastrl.models.spec import Attention
from fastrl.models.trunk import with_zeros
from fastrl.ops import buffers


def forward(work: Work, block: Attention, normed: Tensor) -> Tensor:
    kept = work.kept
    kept["qkv"] = qkv = work.into_mixer(normed).unflatten(1, (-1, block.head_size))
    if block.gated:
        queries, gates, rest = _parts(block, qkv)
        kept["qkv"], kept["gate"] = torch.cat([queries, rest], 1), gates.sigmoid()
    if work.run.recall and (recalled := work.run.recall.attention(work.source.index)):
        kept["attended"] = with_zeros(work.run.batch, recalled["attended"])
        kept["lse"] = with_zeros(work.run.batch, recalled["lse"].T).T.contiguous()
    else:
        inputs = _inputs(work, block)
        kept["attended"], kept["lse"] = work.run.attention.forward(*inputs, block.window, work.weights.sinks)
    return work.out_of_mixer(_result(work, block))


def backward(work: Work, block: Attention, grad: Tensor) -> Tensor:
    kept, weights = work.kept, work.weights
    qkv, result = kept["qkv"], _result(work, block)
    grad_result = work.out_of_mixer_backward(grad).view_as(result)
    work.learn_from(work.own(result))
    grad_qkv = buffers.activation(qkv, qkv.shape)
    outputs = (kept["attended"], kept["lse"], grad_result * kept["gate"] if block.gated else grad_result)
    places = grad_qkv.split([block.heads, block.kv_heads, block.kv_heads], 1)
    of_sinks = work.run.attention.backward(_inputs(work, block), outputs, places, block.window, weights.sinks)
    if of_sinks is not None:
        work.grads[block.tensors["sinks"]] = of_sinks
    _scale_queries(block, grad_qkv)

    names = [block.tensors.get(role, "") for role in ("q_norm", "k_norm")]
    of_norms = qkv.new_empty(2, block.head_size, dtype=work.wide) if any(map(work.trained, names)) else None
    inputs = (qkv, work.run.rotation(block.rotation), weights.q_norm, weights.k_norm)
    work.kernels.norm_rope_backward(*inputs, grad_qkv, of_norms, block.heads, work.spec.eps)
    if of_norms is not None:
        work.grads |= zip(names, of_norms, strict=True)
    if block.gated:
        whole = qkv.new_empty(len(qkv), qkv.shape[1] + block.heads, block.head_size)
        queries, gates, rest = _parts(block, whole)
        queries[:], rest[:] = grad_qkv[:, : block.heads], grad_qkv[:, block.heads :]
        torch.mul(grad_result.mul_(result), 1 - kept["gate"], out=gates)
        grad_qkv = whole
    return work.into_mixer_backward(grad_qkv.flatten(1))


def _parts(block: Attention, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of gated attention: the queries, their gates, and the keys and values."""
    return qkv[:, : 2 * block.heads : 2], qkv[:, 1 : 2 * block.heads : 2], qkv[:, 2 * block.heads :]


def _inputs(work: Work, block: Attention) -> tuple[Tensor, Tensor, Tensor]:
    qkv = work.kept["qkv"]
    rotated = buffers.activation(qkv, (len(qkv), block.heads + block.kv_heads, block.head_size))
    inputs = (qkv, work.run.rotation(block.rotation), work.weights.q_norm, work.weights.k_norm)
    work.kernels.norm_rope_forward(*inputs, rotated, block.heads, work.spec.eps)
    _scale_queries(block, rotated)
    return rotated[:, : block.heads], rotated[:, block.heads :], qkv[:, -block.kv_heads :]


def _scale_queries(block: Attention, heads: Tensor) -> None:
    """The kernels scale scores by 1 / sqrt(head_size), so the queries make up any difference."""
    if block.scale != block.head_size**-0.5:
        heads[:, : block.heads].mul_(block.scale * block.head_size**0.5)


def _result(work: Work, block: Attention) -> Tensor:
    return work.kept["attended"] * work.kept["gate"] if block.gated else work.kept["attended"]
