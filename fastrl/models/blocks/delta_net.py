"""A gated delta net over the packed tree: its state forks where the tree does, and gradients add there."""

import torch
from torch import Tensor
from torch.nn import functional

from fastrl.models.blocks.work import Work
from fastrl.models.spec import DeltaNet


def forward(work: Work, block: DeltaNet, normed: Tensor) -> Tensor:
    kernels = work.run.delta_kernels(block)
    work.kept["qkv"] = qkv = work.into_mixer(normed)
    work.kept["attended"] = read = qkv.new_empty(len(qkv), block.value_heads, block.value_size)
    kernels.delta_rule_forward(*_inputs(work, block), read, block.key_heads)
    result, z = torch.empty_like(read), qkv.split(block.widths, 1)[1]
    kernels.gated_norm_forward(read, z, work.weights.delta_norm, result, work.spec.eps)
    return work.out_of_mixer(result)


def backward(work: Work, block: DeltaNet, grad: Tensor) -> Tensor:
    kernels, paths, weights = work.run.delta_kernels(block), work.run.paths(block.conv_width), work.weights
    qkv, read = work.kept["qkv"], work.kept["attended"]
    grad_qkv, grad_read = torch.empty_like(qkv), torch.empty_like(read)
    (x, z, _, a), (of_x, of_z, of_b, of_a) = qkv.split(block.widths, 1), grad_qkv.split(block.widths, 1)

    result = work.out_of_mixer_backward(grad).view_as(read)  # its gradient at first, and then itself
    outputs = (grad_read, of_z, result if work.waiting else None, work.gradient_of("delta_norm"))
    kernels.gated_norm_backward(read, z, weights.delta_norm, result, *outputs, work.spec.eps)
    work.learn_from(work.own(result))
    del result, outputs

    mixed, beta, decay, *tree = _inputs(work, block)
    of_mixed, of_beta, of_decay = (torch.empty_like(part) for part in (mixed, beta, decay))
    kernels.delta_rule_backward(
        mixed, beta, decay, *tree, grad_read, of_mixed, of_beta, of_decay, block.key_heads
    )
    del mixed, grad_read
    of_step = of_decay * -weights.a_log.exp() * (a + weights.dt_bias).sigmoid()
    of_b[:], of_a[:] = of_beta * beta * (1 - beta), of_step
    for role, parts in (("dt_bias", of_step), ("a_log", of_decay * decay)):
        if (place := work.gradient_of(role)) is not None:
            torch.sum(parts, 0, out=place)

    taps, of_conv = weights.conv.T.contiguous(), work.gradient_of("conv")
    of_taps = None if of_conv is None else torch.empty_like(taps)
    kernels.tree_conv_backward(x, taps, paths.ancestors, paths.forks, of_mixed, of_x, of_taps)
    if of_conv is not None and of_taps is not None:
        of_conv[:, 0] = of_taps.T
    return work.into_mixer_backward(grad_qkv)


def _inputs(work: Work, block: DeltaNet) -> tuple[Tensor, ...]:
    """Of the delta rule: queries, keys and values side by side, beta, the decay's logarithm, and the tree."""
    weights, paths = work.weights, work.run.paths(block.conv_width)
    x, _, b, a = work.kept["qkv"].split(block.widths, 1)
    mixed = x.new_empty(x.shape)
    work.run.delta_kernels(block).tree_conv_forward(x, weights.conv.T.contiguous(), paths.ancestors, mixed)
    beta, decay = b.to(work.wide).sigmoid(), -weights.a_log.exp() * functional.softplus(a + weights.dt_bias)
    return mixed, beta.contiguous(), decay.contiguous(), paths.chunks, paths.roots
