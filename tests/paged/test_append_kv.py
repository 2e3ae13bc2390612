import pytest
import torch

from fastrl.reference import paged
from fastrl.reference.paged import PAGE_SIZE

EPS = 1e-6
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def make_inputs(slots, heads, kv_heads, head_size, dtype, normed, rotated=None, gated=False):
    angles = torch.rand(50, (head_size if rotated is None else rotated) // 2) * 6.28
    slots = torch.tensor(slots, dtype=torch.int32)
    positions = torch.where(slots < 0, -1, torch.randint(50, slots.shape)).int()
    qkv = torch.randn(len(slots), (1 + gated) * heads + 2 * kv_heads, head_size).to(dtype)
    qkv[slots < 0] = torch.nan
    norms = [1 + torch.randn(head_size) / 4 if normed else None for _ in range(2)]
    return [qkv, torch.cat([angles.cos(), angles.sin()], 1), positions, slots, *norms]


def by_complex_numbers(qkv, rotation, positions, slots, q_norm, k_norm, keys, values, q, eps):
    """An oracle for the reference itself: one head at a time, with the rotation as a complex product."""
    heads, kv_heads = q.shape[1], keys.shape[1]
    q.zero_()
    if qkv.shape[1] > heads + 2 * kv_heads:
        qkv = qkv[:, [*range(0, 2 * heads, 2), *range(2 * heads, qkv.shape[1])]]
    width = rotation.shape[1]
    for row, slot in enumerate(slots.tolist()):
        for head, x in enumerate(qkv[row] if slot >= 0 else []):
            if head >= heads + kv_heads:
                values[slot // PAGE_SIZE, head - heads - kv_heads, slot % PAGE_SIZE] = x
                continue
            if q_norm is not None:
                x = x / (x.dot(x) / len(x) + eps).sqrt() * (q_norm if head < heads else k_norm)
            turned = torch.complex(*x[:width].view(2, width // 2)) * torch.complex(
                *rotation[positions[row]].view(2, width // 2)
            )
            place = q[row, head] if head < heads else keys[slot // PAGE_SIZE, head - heads, slot % PAGE_SIZE]
            place.copy_(torch.cat([turned.real, turned.imag, x[width:]]))


def expected(target, inputs, outputs):
    inputs, outputs = (
        [x.to("cpu", torch.float64) if x is not None and x.is_floating_point() else x for x in tensors]
        for tensors in (inputs, outputs)
    )
    (by_complex_numbers if target.name == "reference" else paged.append_kv)(*inputs, *outputs, EPS)
    return outputs


def run(target, kernels, inputs, outputs):
    kernels.append_kv(*(x if x is None else x.to(target.device) for x in inputs), *outputs, EPS)


def assert_matches(got, want):
    rtol = max(torch.finfo(got.dtype).eps, 1e-5)
    torch.testing.assert_close(got.cpu().double(), want, rtol=rtol, atol=1e-5)


def check(target, kernels, slots, heads, kv_heads, head_size, dtype=torch.float32, normed=False, **options):
    inputs = make_inputs(slots, heads, kv_heads, head_size, dtype, normed, **options)
    # The cache starts random, so a stray write shows as surely as a missing one.
    keys, values = (torch.randn(4, kv_heads, PAGE_SIZE, head_size).to(target.device, dtype) for _ in range(2))
    q = torch.full((len(slots), heads, head_size), torch.nan, dtype=dtype, device=target.device)
    want_keys, want_values, want_q = expected(target, inputs, [keys, values, q])
    run(target, kernels, inputs, [keys, values, q])
    assert_matches(q, want_q)
    assert_matches(keys, want_keys)
    assert torch.equal(values.cpu().double(), want_values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("normed", [False, True])
def test_rotates_and_stores(target, kernels, dtype, normed):
    check(target, kernels, [0, 15, 16, 63, 37], 4, 2, 64, dtype, normed)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [(1, 1, 2), (3, 3, 6), (7, 1, 80), (14, 2, 34), (18, 9, 128), (2, 1, 256)],
)
def test_head_counts_and_sizes(target, kernels, heads, kv_heads, head_size):
    check(target, kernels, [21, 3, 48], heads, kv_heads, head_size, torch.bfloat16, normed=True)


@pytest.mark.parametrize(("rotated", "gated"), [(0, False), (6, True), (70, False)])
def test_partly_rotated_heads_and_gates(target, kernels, rotated, gated):
    check(target, kernels, [21, -1, 48], 14, 2, 80, normed=True, rotated=rotated, gated=gated)


@pytest.mark.parametrize("slots", [[-1, 5, -1, -1, 40], [-1], []], ids=["some", "all", "no rows"])
def test_padding_rows_give_zero_queries_and_store_nothing(target, kernels, slots):
    check(target, kernels, slots, 4, 2, 64, normed=True)


def test_cache_offsets_past_32_bits(target, kernels):
    kv_heads, head_size = 2, 64
    pages = 2**31 // (kv_heads * PAGE_SIZE * head_size) + 2
    shape = (pages, kv_heads, PAGE_SIZE, head_size)
    # Memory that is never touched is never committed.
    keys, values = (torch.empty(shape, dtype=torch.bfloat16, device=target.device) for _ in range(2))
    keys[-2:], values[-2:] = 0, 0
    q = torch.zeros(2, 4, head_size, dtype=torch.bfloat16, device=target.device)
    inputs = make_inputs([3, 31], 4, kv_heads, head_size, torch.bfloat16, normed=False)
    want = expected(target, inputs, [keys[-2:], values[-2:], q])
    inputs[3] += (pages - 2) * PAGE_SIZE
    run(target, kernels, inputs, [keys, values, q])
    for got, wanted in zip([keys[-2:], values[-2:], q], want, strict=True):
        assert_matches(got, wanted)
