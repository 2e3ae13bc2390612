"""Tiny problems that hold a kernel to the reference, for the doctor and before its first use on a GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fastrl import ops
from fastrl.ops import backends
from fastrl.ops._tree_attention import tree_attention
from fastrl.reference.paged import PAGE_SIZE


class Inputs:
    """The same numbers each time, and none from the user's generator."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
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
    return x.with_gradients(
        ops.logprobs_and_entropy(logits, x.integers(0, 1030, -100), backend=backend), logits
    )


def _linear_logprobs(x: Inputs, backend: str) -> Sequence[Tensor]:
    hidden, weight, tokens = (
        x.normal(3, 32, grad=True),
        x.normal(131, 32, grad=True),
        x.integers(0, 130, -100),
    )
    outputs = ops.linear_logprobs_and_entropy(hidden, weight, tokens, temperature=4.0, backend=backend)
    return x.with_gradients(outputs, hidden, weight)


def _gae(x: Inputs, backend: str) -> Sequence[Tensor]:
    rewards, values, mask, dones = x.normal(2, 70), x.normal(2, 70), x.normal(2, 70) > -1, x.normal(2, 70) > 2
    return ops.gae(rewards, values, mask, gamma=0.9, dones=dones, bootstrap=x.normal(2), backend=backend)


def _ppo_loss(x: Inputs, backend: str) -> Sequence[Tensor]:
    logp, old, reference, mask = (
        x.normal(2, 70, grad=True),
        x.normal(2, 70),
        x.normal(2, 70),
        x.normal(2, 70) > -1,
    )
    result = ops.ppo_loss(logp, old, x.normal(2), mask, ref_logp=reference, kl_coef=0.1, backend=backend)
    return x.with_gradients(result, logp)


def _value_loss(x: Inputs, backend: str) -> Sequence[Tensor]:
    values = x.normal(2, 70, grad=True)
    return x.with_gradients(ops.value_loss(values, x.normal(2, 70), x.normal(2, 70), backend=backend), values)


def _sample(x: Inputs, backend: str) -> Sequence[Tensor]:
    logits, top_k = 3 * x.normal(3, 1031), x.integers(0, 20, 0)
    return ops.sample(
        logits, top_k=top_k, top_p=torch.tensor([1, 1, 0.8], device=x.device), seed=0, backend=backend
    )


def _tree_attention(x: Inputs, backend: str) -> Sequence[Tensor]:
    q, k, v = (x.normal(21, heads, 64, grad=True) for heads in (2, 1, 1))
    positions, ends = x.integers(*range(12), *range(5, 14)), x.integers(*[21] * 5, *[12] * 7, *[21] * 9)
    return x.with_gradients([tree_attention(q, k, v, positions, ends, 0, backend)], q, k, v)


def _append_kv(x: Inputs, backend: str) -> Sequence[Tensor]:
    keys, values, q = x.normal(2, 1, PAGE_SIZE, 64), x.normal(2, 1, PAGE_SIZE, 64), x.normal(2, 2, 64)
    inputs = (x.normal(2, 4, 64), x.normal(4, 64).float(), x.integers(3, 1), x.integers(19, 1))
    backends.kernels(backend).append_kv(
        *inputs, x.normal(64).float(), x.normal(64).float(), keys, values, q, 1e-6
    )
    return keys, values, q


def _paged_attention(x: Inputs, backend: str) -> Sequence[Tensor]:
    q, keys, values = x.normal(2, 2, 64), x.normal(3, 1, PAGE_SIZE, 64), x.normal(3, 1, PAGE_SIZE, 64)
    rows = (
        x.integers([2, 0], [2, 1]),
        x.integers(0, 1),
        x.integers(17, 30),
        x.integers(1, 1),
        x.integers([0, 2]),
    )
    out = torch.zeros_like(q)
    backends.kernels(backend).paged_attention(q, keys, values, *rows, out, 0)
    return [out]


PROBLEMS: dict[str, Callable[[Inputs, str], Sequence[Tensor]]] = {
    problem.__name__[1:]: problem
    for problem in (
        *(_logprobs, _linear_logprobs, _gae, _ppo_loss, _value_loss, _sample),
        *(_tree_attention, _append_kv, _paged_attention),
    )
}


def disagreement(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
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
        expected = PROBLEMS[op](Inputs(device, dtype), "reference")
        try:
            actual = PROBLEMS[op](Inputs(device, dtype), backend)
            for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
                error = (got - wanted).abs().max().item()
                if not error <= (tolerance * wanted.abs().max().item() if wanted.is_floating_point() else 0):
                    return f"output {index} is off by {error:.3g}"
        except Exception as error:  # a kernel that does not compile or launch fails in many ways
            return f"{type(error).__name__}: {str(error).strip()[:200]}"
    return None
