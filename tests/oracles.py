"""Holds an op to its float64 reference, and builds the awkward inputs that several ops share."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FLAG_DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# Each gives a view equal to its argument. NaN or -1 fills the gaps, so that a stray read shows.
LAYOUTS = {
    "offset": lambda x: _blank(x, x.numel() + 1)[1:].view(x.shape).copy_(x),
    "padded": lambda x: _blank(x, *(n + 3 for n in x.shape))[tuple(slice(n) for n in x.shape)].copy_(x),
    "stepped": lambda x: _blank(x, *x.shape, 2)[..., 0].copy_(x),
    "transposed": lambda x: _reverse_axes(_reverse_axes(x).contiguous()),
}


def _blank(like, *shape):
    return like.new_full(shape, torch.nan if like.is_floating_point() else -1)


def _reverse_axes(tensor):
    return tensor.permute(list(reversed(range(tensor.dim()))))


def moved(value, device):
    """`Tensor.to` would pack a strided view; this keeps its strides and offset."""
    if not isinstance(value, torch.Tensor) or value.device.type == device:
        return value
    storage = value.as_strided((value.untyped_storage().nbytes() // value.element_size(),), (1,), 0)
    return storage.to(device).as_strided(value.shape, value.stride(), value.storage_offset())


def call(target, op, *args, **kwargs):
    """`op` on the backend under test, from CPU tensors to CPU tensors."""
    kwargs = {name: moved(value, target.device) for name, value in kwargs.items()}
    result = op(*(moved(x, target.device) for x in args), **kwargs, backend=target.name)
    if isinstance(result, torch.Tensor):
        return result.cpu()
    parts = [x.cpu() for x in result]
    return result._make(parts) if hasattr(result, "_make") else tuple(parts)


def assert_close(actual, expected, *, ulps=32, floor=1.0, storage_ulps=0.5, what="result"):
    """Allows `ulps` float32 steps at the size of the largest expected value (at least `floor`).

    A half-precision result may also be off by `storage_ulps` steps of its own dtype.
    """
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    finite = expected[expected.isfinite()].abs()
    size = max(floor, finite.max().item()) if finite.numel() else floor
    atol, rtol = ulps * torch.finfo(torch.float32).eps * size, 0.0
    if actual.element_size() == 2:
        limits = torch.finfo(actual.dtype)
        atol, rtol = atol + limits.tiny * limits.eps, storage_ulps * limits.eps
    actual = actual.detach().cpu().double()
    torch.testing.assert_close(
        actual, expected, atol=atol, rtol=rtol, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


def assert_rounds_to(actual, expected):
    """For worked examples, which give four decimals."""
    torch.testing.assert_close(
        actual.detach().cpu().float(), torch.tensor(expected).float(), atol=6e-5, rtol=0
    )


def conform(target, op, *args, ulps=32, grad_ulps=None, grad_floor=1.0, **kwargs):
    """Compares `op` with its float64 reference: outputs, then the gradient of each input that requires one.

    Returns (outputs, gradients) on the CPU.
    """
    given = {**dict(enumerate(args)), **kwargs}
    ours = {name: _leaf(value, lambda x: moved(x, target.device)) for name, value in given.items()}
    exact = {name: _leaf(value, _double) for name, value in given.items()}
    outputs, expected = _apply(op, ours, target.name), _apply(op, exact, "reference")
    for index, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert (output.dtype, output.device.type) == (torch.float32, target.device)
        assert output.requires_grad == wanted.requires_grad, f"output {index}"
        assert_close(output, wanted, ulps=ulps, what=f"output {index}")

    names = [name for name, value in given.items() if getattr(value, "requires_grad", False)]
    upstream = [torch.randn(x.shape) for x in expected if x.requires_grad]
    grads = _gradients(outputs, [ours[name] for name in names], upstream)
    wanted_grads = _gradients(expected, [exact[name] for name in names], upstream)
    storage_ulps = 1.0 if target.emulated else 0.5  # Triton's interpreter truncates to bfloat16
    for name, grad, wanted in zip(names, grads, wanted_grads, strict=True):
        limits = {"ulps": grad_ulps or ulps, "floor": grad_floor, "storage_ulps": storage_ulps}
        assert_close(grad, wanted, **limits, what=f"gradient of input {name}")

    for name, value in given.items():
        if isinstance(value, torch.Tensor):
            assert_close(ours[name].double(), exact[name], ulps=0, what=f"input {name} was changed")
    return [x.detach().cpu() for x in outputs], [x.cpu() for x in grads]


def _double(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor.clone()


def _leaf(value, convert):
    if not isinstance(value, torch.Tensor):
        return value
    return convert(value.detach()).detach().requires_grad_(value.requires_grad)


def _apply(op, inputs, backend):
    args = [value for name, value in inputs.items() if isinstance(name, int)]
    kwargs = {name: value for name, value in inputs.items() if isinstance(name, str)}
    result = op(*args, **kwargs, backend=backend)
    return [result] if isinstance(result, torch.Tensor) else list(result)


def _gradients(outputs, inputs, upstream):
    if not inputs:
        return []
    outputs = [x for x in outputs if x.requires_grad]
    return torch.autograd.grad(outputs, inputs, [g.to(x) for g, x in zip(upstream, outputs, strict=True)])


def hidden_by(mask, *tensors):
    """Copies of `tensors` with NaN wherever `mask` is 0."""
    return [torch.where(mask != 0, x.detach(), torch.nan).requires_grad_(x.requires_grad) for x in tensors]


def spread_past_int32(rows, device, axis=0):
    """A view equal to the matrix `rows`, whose last index on `axis` lies over 2^31 elements from the first.

    On a CPU only the pages that are written take memory.
    """
    strides = [1, 1]
    strides[axis] = 2**31 // (rows.shape[axis] - 1) + 64
    try:
        view = torch.empty_strided(rows.shape, strides, dtype=rows.dtype, device=device)
    except RuntimeError as error:
        pytest.skip(f"cannot reserve 2^31 elements: {error}")
    return view.copy_(rows)


def free_gib(device="cpu"):
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] / 2**30
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():
        return 0.0
    free = int(meminfo.read_text().split("MemAvailable:")[1].split()[0]) * 1024
    limit, used = (Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory.current"))
    if limit.exists() and limit.read_text().strip().isdigit():
        free = min(free, int(limit.read_text()) - int(used.read_text()))
    return free / 2**30


def run_python(source):
    """What `source` prints in a fresh interpreter."""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
