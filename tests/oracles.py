"""Holds an op to its float64 reference, and builds the awkward inputs that several ops share."""

import itertools
import math
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from fastrl import limits, ops

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FLAG_DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.bfloat16]
OPS = [name for name in ops.__all__ if name.islower()]
each_op = pytest.mark.parametrize("name", OPS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# Each gives a view equal to its argument. NaN or -1 fills the gaps, so that a stray read shows.
LAYOUTS = {
    "offset": lambda x: _blank(x, x.numel() + 1)[1:].view(x.shape).copy_(x),
    "padded": lambda x: _blank(x, *(n + 3 for n in x.shape))[tuple(slice(n) for n in x.shape)].copy_(x),
    "stepped": lambda x: _blank(x, *x.shape, 2)[..., 0].copy_(x),
    "transposed": lambda x: _reverse_axes(_reverse_axes(x).contiguous()),
    "negated": lambda x: torch._neg_view(-x) if x.is_floating_point() else x,  # as z.conj().imag is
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
    return tensor.to("cpu", torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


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


def filtered_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """What `sample` should draw from, for one row."""
    logits = logits.tolist()
    ranked = sorted(logits, reverse=True)
    best, floor = ranked[0], ranked[top_k - 1 if 0 < top_k < len(ranked) else -1]
    if top_p < 1:
        running = list(itertools.accumulate(math.exp((x - best) / temperature) for x in ranked if x >= floor))
        floor = next(x for x, mass in zip(ranked, running, strict=False) if mass >= top_p * running[-1])
    odds = torch.tensor(
        [math.exp((x - best) / temperature) * (x >= floor) for x in logits], dtype=torch.float64
    )
    odds[odds < min_p] = 0
    return odds / odds.sum()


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
    return limits.available_memory() / 2**30


def run_python(source):
    """What `source` prints in a fresh interpreter."""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Case(NamedTuple):
    """A valid call of an op with every optional tensor given."""

    op: Callable
    tensors: dict
    settings: dict

    def run(self, backend, op=None):
        """The outputs and, if they have any, the gradients of a weighted sum of them."""
        result = (op or self.op)(**self.tensors, **self.settings, backend=backend)
        outputs = [result] if isinstance(result, torch.Tensor) else list(result)
        leaves = [x for x in self.tensors.values() if x.requires_grad]
        upstream = [torch.arange(x.numel()).cos().view(x.shape) for x in outputs if x.requires_grad]
        return [x.detach() for x in (*outputs, *_gradients(outputs, leaves, upstream))]


def example(name, device="cpu", rows=3, steps=5, vocab=11):
    def floats(*shape, trained=False):
        return torch.randn(*shape, device=device).mul(0.5).requires_grad_(trained)

    def flags():
        return torch.rand(rows, steps, device=device) < 0.6

    tokens, settings = torch.randint(vocab, (rows, steps), device=device), {"temperature": 0.7}
    if name.startswith("logprobs"):
        tensors = {"logits": floats(rows, steps, vocab, trained=True), "tokens": tokens}
    elif name.startswith("linear"):
        shapes = {"hidden": (rows, steps, 6), "weight": (vocab, 6), "bias": (vocab,)}
        tensors = {key: floats(*shape, trained=True) for key, shape in shapes.items()} | {"tokens": tokens}
        settings |= {"logit_scale": 1.5, "softcap": 8.0}
    elif name == "sample":
        tensors = {"logits": floats(rows, vocab), "seed": tokens[:, 0], "top_k": tokens[:, 1]}
        settings |= {"top_p": 0.9, "min_p": 0.01}
    elif name == "ppo_loss":
        tensors = {"logp": floats(rows, steps, trained=True), "advantages": floats(rows), "mask": flags()}
        tensors |= {key: floats(rows, steps) for key in ("old_logp", "ref_logp", "weights")}
        settings = {"clip": 0.1, "clip_high": 0.3, "dual_clip": 2.0, "kl_coef": 0.1, "normalizer": 7.0}
    elif name == "value_loss":
        tensors = {"values": floats(rows, steps, trained=True), "mask": flags()}
        tensors |= {key: floats(rows, steps) for key in ("old_values", "returns")}
        settings = {"clip": 0.3, "reduction": "constant", "max_length": 9}
    else:
        tensors = {
            "rewards": floats(rows, steps),
            "mask": flags(),
            "dones": flags(),
            "bootstrap": floats(rows),
        }
        tensors |= {"values": floats(rows, steps)} if name == "gae" else {}
        settings = {"gamma": 0.9, "lam": 0.8} if name == "gae" else {"gamma": 0.9}
    return Case(getattr(ops, name), tensors, settings)
