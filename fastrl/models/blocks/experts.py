"""Routed experts, and a shared one. Pairs of a token and an expert are sorted by expert.

A pair's weight scales its inner values, so the last product can add straight to the token's result.
"""

from functools import partial

import torch
from torch import Tensor

from fastrl.models import lora
from fastrl.models.blocks.dense import activate
from fastrl.models.blocks.work import Work
from fastrl.models.spec import Experts
from fastrl.ops.products import product

UP, DOWN = "experts_gate_up", "experts_down"


def forward(work: Work, block: Experts, normed: Tensor, finish: bool) -> Tensor | None:
    kept, recall = work.kept, work.run.recall
    route(work, block, work.project("router", normed))
    pairs = _Pairs(work, block)
    if recall and recall.whole:
        kept[UP] = recall.pairs(work.source.index, UP, pairs.order, block.top_k)
    else:
        bias = getattr(work.weights, UP).bias
        start = None if bias is None else bias.to(normed.dtype).index_select(0, pairs.experts)
        kept[UP] = pairs.project(UP, normed, start)
    if block.shared_inner:
        kept["gate_up"], kept["shared_gate"] = (
            work.project(role, normed) for role in ("gate_up", "shared_gate")
        )
    if not finish:
        return None
    result = torch.zeros_like(normed, dtype=work.wide)
    pairs.project(DOWN, activate(work, block.activation, kept[UP]).mul_(pairs.weights), result)
    if (bias := getattr(work.weights, DOWN).bias) is not None:
        result += product(pairs.by_expert.to(normed.dtype), bias)
    if block.shared_inner:
        inner = activate(work, block.activation, kept["gate_up"])
        result += work.project("down", inner.mul_(kept["shared_gate"].sigmoid()))
    return result.to(normed.dtype)


def route(work: Work, block: Experts, logits: Tensor) -> None:
    index, run = work.source.index, work.run
    chosen = run.routing.choose(index, logits, block.top_k, run.recall.chosen(index) if run.recall else None)
    work.kept |= {"router": logits, "chosen": chosen}


def backward(work: Work, block: Experts, grad: Tensor) -> Tensor:
    kept, pairs = work.kept, _Pairs(work, block)
    grad_gate_up, pulls = _scaled_backward(work, block, UP, pairs.project_backward(DOWN, grad), pairs.weights)
    by_token = torch.empty_like(pulls).index_copy_(0, pairs.order.long(), pulls).view(len(grad), -1)
    pulls = torch.zeros_like(pairs.shares).scatter_(1, kept["chosen"], by_token)
    if (bias := getattr(work.weights, DOWN).bias) is not None:
        pulls += pairs.by_expert * product(grad, bias.T)
        if work.trained(name := block.tensors[f"{DOWN}_bias"]):
            work.grads[name] = product(pairs.by_expert.T.to(grad.dtype), grad, work.wide)
    of_router = pulls - pairs.shares * pulls.sum(1, keepdim=True) + kept.pop("grad_router", 0)

    of_inputs = {"router": of_router}
    if block.shared_inner:
        share = kept["shared_gate"].sigmoid()
        of_inputs["gate_up"], pulls = _scaled_backward(
            work, block, "gate_up", work.project_backward("down", grad), share
        )
        of_inputs["shared_gate"] = pulls * (1 - share)
    if work.trained(name := block.tensors.get(f"{UP}_bias", "")):
        work.grads[name] = pairs.sums(grad.new_ones(len(grad_gate_up), 1), None, grad_gate_up, None)[:, 0]
    total = pairs.project_backward(UP, grad_gate_up, torch.zeros_like(grad, dtype=work.wide)).to(grad.dtype)
    for role, part in of_inputs.items():
        work.project_backward(role, part.to(grad.dtype), total)
    return total


def _scaled_backward(
    work: Work, block: Experts, key: str, grad: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Back through scales * activation(kept[key]): the gradients of that, and of the scales' logarithms."""
    gate_up = work.kept.pop(key)
    grad_gate_up, inner = torch.empty_like(gate_up), torch.empty_like(grad)
    work.kernels.swiglu_backward(gate_up, grad.mul_(scales), grad_gate_up, inner, *block.activation.gating)
    pulls = grad.mul_(inner).sum(1, keepdim=True, dtype=work.wide)
    if work.waiting:
        work.learn_from(inner.mul_(scales))
    return grad_gate_up, pulls


class _Pairs:
    """One layer's pairs, and the products on them. UP goes from tokens to pairs, and DOWN back to tokens."""

    def __init__(self, work: Work, block: Experts) -> None:
        self.work, self.block, self.kernels = work, block, work.run.expert_kernels
        chosen, logits = work.kept["chosen"], work.kept["router"].to(work.wide)
        self.experts, order = chosen.flatten().sort(stable=True)
        every = torch.arange(block.count + 1, device=chosen.device)
        self.order, self.starts = order.int(), torch.searchsorted(self.experts, every, out_int32=True)
        unchosen = torch.ones_like(logits, dtype=torch.bool).scatter_(1, chosen, False)
        self.shares = (logits.masked_fill(unchosen, -torch.inf) if block.renormalized else logits).softmax(1)
        self.by_expert = self.shares.masked_fill(unchosen, 0)
        self.weights = self.shares.gather(1, chosen).view(-1, 1).index_select(0, order)

    def project(self, role: str, x: Tensor, total: Tensor | None) -> Tensor:
        matrices, (reads, writes) = getattr(self.work.weights, role), self._orders(role)
        if self._scale(role):
            self.work.kept[f"{role}_low"] = low = self._product(x, reads, matrices.a)
            total = self._product(low, None, matrices.b, total, writes)
        return self._product(x, reads, matrices.weight, total, writes)

    def project_backward(self, role: str, grad: Tensor, total: Tensor | None = None) -> Tensor:
        matrices, (reads, writes), grad_low = getattr(self.work.weights, role), self._orders(role), None
        total = self._product(grad, writes, matrices.weight.mT, total, reads)
        if self._scale(role):
            grad_low = self._product(grad, writes, matrices.b.mT)
            self._product(grad_low, None, matrices.a.mT, total, reads)
        if grad_low is not None or self.work.trained(self.block.tensors[role]):
            self.work.waiting.append(partial(self._weight_gradients, role, grad, grad_low))
        return total

    def sums(
        self,
        a: Tensor,
        a_order: Tensor | None,
        b: Tensor,
        b_order: Tensor | None,
        total: Tensor | None = None,
    ) -> Tensor:
        """For each expert, a^T b over its pairs, added to `total`."""
        shape = (self.block.count, a.shape[1], b.shape[1])
        result = a.new_empty(shape, dtype=self.work.wide) if total is None else total
        self.kernels.grouped_gradient(a, a_order, b, b_order, self.starts, result, total is not None)
        return result

    def _weight_gradients(self, role: str, grad: Tensor, grad_low: Tensor | None, x: Tensor) -> None:
        work, name, (reads, writes) = self.work, self.block.tensors[role], self._orders(role)
        if grad_low is not None:
            of_a = self.sums(grad_low, None, x, reads)
            if (low := work.kept.get(f"{role}_low")) is None:  # its product was not needed, or was recalled
                low = self._product(x, reads, getattr(work.weights, role).a)
            of_b = self.sums(low, None, grad, writes).mT * self._scale(role)
            work.grads |= zip(lora.parts_of(name), lora.as_stored(of_a, of_b), strict=True)
        if work.trained(name):
            parameter = work.source.parameters[name]
            sides = (x, reads, grad, writes) if self.block.transposed else (grad, writes, x, reads)
            if work.run.into_grad and parameter.dtype == work.wide and parameter.is_contiguous():
                parameter.grad = self.sums(*sides, parameter.grad)
            else:
                work.grads[name] = self.sums(*sides)

    def _product(
        self,
        x: Tensor,
        reads: Tensor | None,
        weight: Tensor,
        total: Tensor | None = None,
        writes: Tensor | None = None,
    ) -> Tensor:
        result = x.new_empty(len(self.order), weight.shape[1]) if total is None else total
        self.kernels.grouped_product(x, reads, weight, self.starts, result, writes, total is not None)
        return result

    def _orders(self, role: str) -> tuple[Tensor | None, Tensor | None]:
        """For its input and for its output: the order, on the side that has a row for each token."""
        return (self.order, None) if role == UP else (None, self.order)

    def _scale(self, role: str) -> float:
        """That of its adapter, or 0 if none counts."""
        return self.work.source.scales.get(self.block.tensors[role], 0.0)
