"""The training kernels of experts and delta nets, on every back end, against their definitions in float64."""

import pytest
import torch
from models.episodes import episode

from fastrl.models.packing import pack
from fastrl.models.spec import Activation
from fastrl.ops import backends
from fastrl.ops.backends import reference
from fastrl.ops.delta_net import Paths

TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 2.0**-6}  # of the largest expected value
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def compare(target, name, *args):
    """Checks every tensor among `args`, after the kernel."""
    if target.name in ("reference", "cuda"):
        pytest.skip("it has no such kernels")

    def run(backend, place):
        copies = [place(x) if torch.is_tensor(x) else x for x in args]
        getattr(backend, name)(*copies)
        return [x for x in copies if torch.is_tensor(x)]

    def on_device(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=target.device).copy_(x)

    found = run(backends.kernels(target.name), on_device)
    wanted = run(reference, lambda x: x.double() if x.is_floating_point() else x)
    tolerance = max(TOLERANCE.get(x.dtype, 0) for x in found)
    for index, (got, expected) in enumerate(zip(found, wanted, strict=True)):
        if got.is_floating_point() and (name, index) != ("tree_conv_backward", 4):  # which is overwritten
            assert (got.cpu() - expected).abs().max() <= tolerance * expected.abs().max(), (name, index)


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def spaced(rows, width, dtype):
    return torch.randn(rows, width + 3).to(dtype)[:, :width]


def forest():
    """Two trees. One forks within a convolution's reach of other forks, and has a segment of two chunks."""
    trunk = [1] * 36
    leaves = [[*trunk, 2, 2, 3], [*trunk, 2, 2, 4, 4], [*trunk, 2, 5], [*trunk, 6, 6], [8]]
    (batch,) = pack([episode(ids, [0]) for ids in leaves], 1000)
    return len(batch.tokens), Paths.of(batch.subtree_end, 4)


@each_dtype
def test_grouped_products(target, dtype):
    tokens = 66 if target.name == "triton" else 800  # so that a run takes more than one tile, or part
    chosen = torch.stack([torch.full((tokens,), 3), torch.randint(2, (tokens,)) * 2], 1)  # none takes 1 or 4
    experts, order = chosen.flatten().sort(stable=True)
    order, starts = order.int(), torch.searchsorted(experts, torch.arange(6)).int()
    x, pairs, weight = (
        spaced(tokens, 21, dtype),
        spaced(2 * tokens, 53, dtype),
        torch.randn(5, 53, 21).to(dtype),
    )
    compare(
        target, "grouped_product", x, order, weight, starts, blank(2 * tokens, 53, dtype=dtype), None, False
    )
    compare(
        target, "grouped_product", pairs, None, weight.mT, starts, spaced(2 * tokens, 21, dtype), None, True
    )
    compare(target, "grouped_product", pairs, None, weight.mT, starts, torch.randn(tokens, 21), order, True)
    compare(target, "grouped_gradient", pairs, None, x, order, starts, blank(5, 53, 21), False)
    compare(target, "grouped_gradient", x, order, pairs, None, starts, torch.randn(5, 21, 53), True)


@each_dtype
def test_tree_conv(target, dtype):
    rows, paths = forest()
    inputs = (spaced(rows, 37, dtype), torch.randn(4, 37), paths.ancestors)
    compare(target, "tree_conv_forward", *inputs, blank(rows, 37, dtype=dtype))
    compare(
        target,
        "tree_conv_backward",
        *inputs,
        paths.forks,
        *(spaced(rows, 37, dtype) for _ in range(2)),
        blank(4, 37),
    )


@pytest.mark.parametrize(
    ("dtype", "heads", "size"), [(torch.float32, 2, 21), (torch.bfloat16, 1, 70)], ids=str
)
def test_delta_rule(target, dtype, heads, size):
    if target.name == "triton" and target.emulated and dtype != torch.float32:
        pytest.skip("the interpreter takes seconds for each chunk")
    rows, paths = forest()
    mixed, decay = spaced(rows, 2 * 19 + heads * size, dtype), -0.1 * torch.rand(rows, heads)
    decay[20] = -100  # forgetting all must not overflow
    inputs = (mixed, torch.rand(rows, heads), decay, paths.chunks, paths.roots)
    compare(target, "delta_rule_forward", *inputs, blank(rows, heads, size, dtype=dtype), 1)
    places = (blank(*mixed.shape, dtype=dtype), blank(rows, heads), blank(rows, heads))
    compare(target, "delta_rule_backward", *inputs, torch.randn(rows, heads, size).to(dtype), *places, 1)


@each_dtype
def test_gated_norm(target, dtype):
    x, upstream = torch.randn(2, 13, 3, 21).to(dtype)
    inputs, result = (x, spaced(13, 63, dtype), torch.randn(21)), blank(*x.shape, dtype=dtype)
    compare(target, "gated_norm_forward", *inputs, result, 1e-2)
    compare(
        target,
        "gated_norm_backward",
        *inputs,
        upstream,
        result,
        spaced(13, 63, dtype),
        result,
        blank(21),
        1e-2,
    )


@pytest.mark.parametrize("activation", [Activation("gelu_tanh"), Activation("clamped", 1.7, 1.0, True)])
def test_other_activations(target, activation):
    gate_up = 2 * torch.randn(5, 2 * 43)
    compare(target, "swiglu_forward", gate_up, blank(5, 43), *activation.gating)
    compare(
        target, "swiglu_backward", gate_up, torch.randn(5, 43), blank(5, 86), blank(5, 43), *activation.gating
    )


def test_partial_rotation(target):
    qkv, grad = torch.randn(2, 9, 5, 42)
    inputs = (qkv, torch.randn(9, 10), *torch.randn(2, 42))
    compare(target, "norm_rope_forward", *inputs, blank(9, 4, 42), 3, 1e-3)
    compare(target, "norm_rope_backward", *inputs, grad, blank(2, 42), 3, 1e-3)
