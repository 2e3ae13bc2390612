"""The kernels between a layer's products, against autograd through their definitions in float64."""

import pytest
import torch
from oracles import each_dtype

from fastrl.ops.backends import reference

# Of the largest expected value.
TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}


def compare(kernels, device, name, *args):
    """Every tensor among `args`, after the kernel. One that is given twice is one tensor."""

    def run(backend, place):
        copies = {id(x): place(x.clone()) for x in args if isinstance(x, torch.Tensor)}
        getattr(backend, name)(*(copies.get(id(x), x) for x in args))
        return copies.values()

    for got, wanted in zip(
        run(kernels, lambda x: x.to(device)), run(reference, torch.Tensor.double), strict=True
    ):
        assert (got.cpu() - wanted).abs().max() <= TOLERANCE[got.dtype] * wanted.abs().max()


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (70, 39), (37, 2560)], ids=str)
def test_add_norm(kernels, device, dtype, shape):
    x, gain = torch.randn(shape), torch.randn(shape[1])
    delta, upstream = torch.randn(2, *shape).to(dtype)
    x[0] *= 1e-3  # where eps counts
    compare(kernels, device, "add_norm_forward", x, delta, gain, x, blank(*shape, dtype=dtype), 1e-5)
    compare(kernels, device, "add_norm_forward", x, None, gain, None, blank(*shape, dtype=dtype), 1e-5)
    inputs = (x, gain, upstream, torch.randn(shape), blank(*shape))
    compare(
        kernels,
        device,
        "add_norm_backward",
        *inputs,
        blank(*shape, dtype=dtype),
        upstream,
        blank(shape[1]),
        1e-5,
    )
    compare(kernels, device, "add_norm_backward", *inputs, None, None, None, 1e-5)


@each_dtype
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "size"), [(1, 1, 1, 6), (9, 3, 1, 22), (50, 4, 2, 128)]
)
def test_norm_rope(kernels, device, dtype, normed, length, heads, kv_heads, size):
    qkv, grad = torch.randn(2, length, heads + 2 * kv_heads, size).to(dtype)
    inputs = (qkv, torch.randn(length, size), *(torch.randn(2, size) if normed else (None, None)))
    out = blank(length, heads + kv_heads, size, dtype=dtype)
    compare(kernels, device, "norm_rope_forward", *inputs, out, heads, 1e-3)
    compare(
        kernels, device, "norm_rope_backward", *inputs, grad, blank(2, size) if normed else None, heads, 1e-3
    )


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (45, 53), (3, 1536)], ids=str)
def test_swiglu(kernels, device, dtype, shape):
    gate_up, upstream = (4 * torch.randn(shape[0], 2 * shape[1])).to(dtype), torch.randn(shape).to(dtype)
    gate_up[1:, 0] = -200  # its exponential overflows
    compare(kernels, device, "swiglu_forward", gate_up, blank(*shape, dtype=dtype))
    for again in (upstream, None):
        compare(
            kernels, device, "swiglu_backward", gate_up, upstream, blank(*gate_up.shape, dtype=dtype), again
        )
