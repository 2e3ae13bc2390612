"""Tiny problems that hold a kernel to the reference, for the doctor and before its first use on a GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fastrl.ops import backends
from fastrl.ops._gae import gae
from fastrl.ops._linear_logprobs import linear_logprobs_and_entropy
from fastrl.ops._logprobs import logprobs_and_entropy
from fastrl.ops._losses import ppo_loss, value_loss
from fastrl.ops._sample import sample
from fastrl.ops.delta_net import Paths
from fastrl.ops.rounding import narrow
from fastrl.ops.tree_attention import tree_attention
from fastrl.reference.layers import Gating
from fastrl.reference.paged import PAGE_SIZE


class Inputs:
    """The same numbers each time, and none from the user's generator."""

    def __init__(self, device: torch.device, dtype: torch.dtype, heads: backends.Heads | None) -> None:
        self.heads, self.kv_heads, self.head_size = heads or (2, 1, 64)
        self.device, self.dtype = device, dtype if dtype.is_floating_point else torch.float32
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, grad: bool = False) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, self.dtype).requires_grad_(grad)

    def integers(self, *values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def with_gradients(self, outputs: Sequence[Tensor], *leaves: Tensor) -> list[Tensor]:
        total = sum((output * self.normal(*output.shape)).sum() for output in outputs if output.requires_grad)
        return [*outputs, *torch.autograd.grad(total, leaves)]  # type: ignore[arg-type]


def _logprobs(x: Inputs, backend: str) -> Sequence[Tensor]:
    logits = x.normal(3, 1031, grad=True)
    return x.with_gradients(logprobs_and_entropy(logits, x.integers(0, 1030, -100), backend=backend), logits)


def _linear_logprobs(x: Inputs, backend: str) -> Sequence[Tensor]:
    hidden, weight, tokens = (
        x.normal(3, 32, grad=True),
        x.normal(131, 32, grad=True),
        x.integers(0, 130, -100),
    )
    outputs = linear_logprobs_and_entropy(hidden, weight, tokens, temperature=4.0, backend=backend)
    return x.with_gradients(outputs, hidden, weight)


def _gae(x: Inputs, backend: str) -> Sequence[Tensor]:
    rewards, values, mask, dones = x.normal(2, 70), x.normal(2, 70), x.normal(2, 70) > -1, x.normal(2, 70) > 2
    return gae(rewards, values, mask, gamma=0.9, dones=dones, bootstrap=x.normal(2), backend=backend)


def _ppo_loss(x: Inputs, backend: str) -> Sequence[Tensor]:
    logp, old, reference, mask = (
        x.normal(2, 70, grad=True),
        x.normal(2, 70),
        x.normal(2, 70),
        x.normal(2, 70) > -1,
    )
    result = ppo_loss(logp, old, x.normal(2), mask, ref_logp=reference, kl_coef=0.1, backend=backend)
    return x.with_gradients(result, logp)


def _value_loss(x: Inputs, backend: str) -> Sequence[Tensor]:
    values = x.normal(2, 70, grad=True)
    return x.with_gradients(value_loss(values, x.normal(2, 70), x.normal(2, 70), backend=backend), values)


def _sample(x: Inputs, backend: str) -> Sequence[Tensor]:
    top_k, top_p = x.integers(0, 20, 0), torch.tensor([1, 1, 0.8], device=x.device)
    return [
        result
        for vocab in (1031, 8208)  # Triton compiles the second as it does a real model's
        for result in sample(3 * x.normal(3, vocab), top_k=top_k, top_p=top_p, seed=0, backend=backend)
    ]


def _tree_attention(x: Inputs, backend: str) -> Sequence[Tensor]:
    q, k, v = (x.normal(21, heads, x.head_size, grad=True) for heads in (x.heads, x.kv_heads, x.kv_heads))
    positions, ends = x.integers(*range(12), *range(5, 14)), x.integers(*[21] * 5, *[12] * 7, *[21] * 9)
    return x.with_gradients([tree_attention(q, k, v, positions, ends, 0, backend)], q, k, v)


def _layer(x: Inputs, backend: str) -> Sequence[Tensor]:
    kernels, size, results = backends.kernels(backend), x.head_size, []

    def blank(*shape: int, wide: bool = False) -> Tensor:
        results.append(torch.zeros(shape, dtype=torch.float32 if wide else x.dtype, device=x.device))
        return results[-1]

    stream, gain = x.normal(3, 96).float(), x.normal(96).float()
    kernels.add_norm_forward(stream, x.normal(3, 96), gain, blank(3, 96, wide=True), blank(3, 96), 1e-6)
    places = (blank(3, 96, wide=True), blank(3, 96), blank(3, 96), blank(96, wide=True))
    kernels.add_norm_backward(stream, gain, x.normal(3, 96), x.normal(3, 96).float(), *places, 1e-6)
    gate_up = x.normal(3, 192)
    kernels.swiglu_forward(gate_up, blank(3, 96), *Gating())
    kernels.swiglu_backward(gate_up, x.normal(3, 96), blank(3, 192), blank(3, 96), *Gating())
    qkv, grad = (x.normal(3, x.heads + 2 * x.kv_heads, size) for _ in range(2))
    inputs = (qkv, x.normal(3, size).float(), x.normal(size).float(), x.normal(size).float())
    kernels.norm_rope_forward(*inputs, blank(3, x.heads + x.kv_heads, size), x.heads, 1e-6)
    kernels.norm_rope_backward(*inputs, grad, blank(2, size, wide=True), x.heads, 1e-6)
    return [*results, grad]


def _experts(x: Inputs, backend: str) -> Sequence[Tensor]:
    kernels, order, starts = backends.kernels(backend), x.integers(2, 5, 0, 1, 3, 4), x.integers(0, 2, 2, 6)
    tokens, weight, pairs = x.normal(3, 144), x.normal(3, 160, 144), x.normal(6, 160)
    back, of_weight = x.normal(3, 144).float(), x.normal(3, 160, 144).float()
    kernels.grouped_product(tokens, order, weight, starts, pairs, None, False)
    kernels.grouped_product(pairs, None, weight.mT, starts, back, order, True)
    kernels.grouped_gradient(pairs, None, tokens, order, starts, of_weight, False)
    return pairs, back, of_weight


def _delta_net(x: Inputs, backend: str) -> Sequence[Tensor]:
    kernels, paths = backends.kernels(backend), Paths.of(x.integers(*[9] * 4, *[6] * 2, *[9] * 3), 4)
    channels, shape = (2 * x.kv_heads + x.heads) * x.head_size, (9, x.heads, x.head_size)
    raw, mixed, of_raw, of_mixed = (x.normal(9, channels) for _ in range(4))
    read, result, of_read, upstream = (x.normal(*shape) for _ in range(4))
    taps, of_taps = (x.normal(4, channels).float() for _ in range(2))
    gate, of_gate = (x.normal(*shape).flatten(1) for _ in range(2))
    gain, of_gain = (x.normal(x.head_size).float() for _ in range(2))
    beta, decay, of_beta, of_decay = (x.normal(9, x.heads).float().sigmoid() for _ in range(4))
    inputs = (mixed, beta, -decay, paths.chunks, paths.roots)
    kernels.tree_conv_forward(raw, taps, paths.ancestors, mixed)
    kernels.delta_rule_forward(*inputs, read, x.kv_heads)
    kernels.delta_rule_backward(*inputs, upstream, of_mixed, of_beta, of_decay, x.kv_heads)
    kernels.tree_conv_backward(raw, taps, paths.ancestors, paths.forks, of_mixed, of_raw, of_taps)
    kernels.gated_norm_forward(upstream, gate, gain, result, 1e-6)
    kernels.gated_norm_backward(upstream, gate, gain, x.normal(*shape), of_read, of_gate, None, of_gain, 1e-6)
    return read, result, of_read, of_gate, of_gain, of_beta, of_decay, of_raw, of_taps


def _narrow(x: Inputs, backend: str) -> Sequence[Tensor]:
    return [narrow(x.normal(48, 64).float() * 1.001, "weight", backend=backend).view(torch.int16)]


def _append_kv(x: Inputs, backend: str) -> Sequence[Tensor]:
    size = x.head_size
    keys, values = (x.normal(2, x.kv_heads, PAGE_SIZE, size) for _ in range(2))
    q, qkv = x.normal(2, x.heads, size), x.normal(2, x.heads + 2 * x.kv_heads, size)
    inputs = (qkv, x.normal(4, size).float(), x.integers(3, 1), x.integers(19, 1))
    norms = (x.normal(size).float(), x.normal(size).float())
    backends.kernels(backend).append_kv(*inputs, *norms, keys, values, q, 1e-6)
    return keys, values, q


def _paged(x: Inputs, rows: int) -> list[Tensor]:
    """Queries, keys, values, and a table with room for enough keys to be split."""
    keys, values = (x.normal(3, x.kv_heads, PAGE_SIZE, x.head_size) for _ in range(2))
    return [x.normal(rows, x.heads, x.head_size), keys, values, x.integers([2, 0] * 16, [2, 1] * 16)]


def _paged_attention(x: Inputs, backend: str) -> Sequence[Tensor]:
    results = []
    for padding in (0, 1022 if x.device.type == "cuda" else 6):  # few rows are split, and many are not
        pairs = ((0, 1, 0), (17, 30, -1), (1, 1, 0))
        rows = [x.integers(first, second, *[rest] * padding) for first, second, rest in pairs]
        inputs = _paged(x, 2 + padding)
        results.append(torch.zeros_like(inputs[0]))
        backends.kernels(backend).paged_attention(*inputs, *rows, x.integers([0, 2]), results[-1], 0)
    return results


def _prefill_attention(x: Inputs, backend: str) -> Sequence[Tensor]:
    inputs, rows = _paged(x, 3), (x.integers(0, 1, 1), x.integers(17, 15, 16), x.integers([1, 2], [0, 1]))
    out = torch.zeros_like(inputs[0])
    backends.kernels(backend).prefill_attention(*inputs, *rows, out, 0)
    return [out]


def _delta_step(x: Inputs, backend: str) -> Sequence[Tensor]:
    states, history, out = x.normal(3, 2, 16, 16).float(), x.normal(3, 3, 64).float(), x.normal(4, 32)
    weights = (x.normal(*shape).float() for shape in ((64, 4), (2,), (2,), (16,)))
    rows = (x.integers(7, 0, 1, 2), x.integers([0, 1, 1, 0, 0], [1, 3, 0, 2, 2], [0, 0, 0, 0, 0]))
    backends.kernels(backend).delta_step(
        x.normal(4, 100), *weights, *rows, states, history, x.normal(4, 64), out, 1e-6
    )
    return states, history, out


def _expert_step(x: Inputs, backend: str) -> Sequence[Tensor]:
    kernels, chosen, weights = backends.kernels(backend), x.integers(*[[0, 0]] * 3), x.normal(3, 2).float()
    groups, results, out = (
        (x.integers(*[[0] * 3] * 4), x.integers(*[0] * 4)),
        x.normal(6, 32),
        x.normal(3, 32),
    )
    kernels.route_rows(x.normal(3, 4), x.integers(5, -1, 0), chosen, weights, *groups, True)
    adapter = (x.normal(6, 16), x.normal(4, 32, 16))
    kernels.expert_product(x.normal(3, 32), x.normal(4, 32, 32), x.normal(4, 32), *adapter, *groups, results)
    kernels.mix_experts(results.view(3, 2, 32), weights, x.normal(3, 1), out)
    return chosen, weights, out


PROBLEMS: dict[str, Callable[[Inputs, str], Sequence[Tensor]]] = {
    problem.__name__[1:]: problem
    for problem in (
        *(_logprobs, _linear_logprobs, _gae, _ppo_loss, _value_loss, _sample),
        *(_tree_attention, _layer, _experts, _delta_net, _narrow),
        *(_append_kv, _paged_attention, _prefill_attention, _delta_step, _expert_step),
    )
}


def disagreement(
    op: str, backend: str, device: torch.device, dtype: torch.dtype, heads: backends.Heads | None = None
) -> str | None:
    # float32 leaves room for TF32 in the reference's products, which a user may have switched on.
    tolerance = 5e-3 if dtype == torch.float32 else 4e-2
    # The first use may come inside any of these modes, or inside a checkpoint that counts saved tensors.
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor),
    ):
        expected = PROBLEMS[op](Inputs(device, dtype, heads), "reference")
        try:
            actual = PROBLEMS[op](Inputs(device, dtype, heads), backend)
            for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
                error = (got - wanted).abs().max().item()
                if not error <= (tolerance * wanted.abs().max().item() if wanted.is_floating_point() else 0):
                    return f"output {index} is off by {error:.3g}"
        except Exception as error:  # a kernel that does not compile or launch fails in many ways
            return f"{type(error).__name__}: {str(error).strip()[:200]}"
    return None
