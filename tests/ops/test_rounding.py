"""Rounding to bfloat16 that keeps a step far smaller than the spacing."""

import pytest
import torch

from fastrl.ops.rounding import narrow
from fastrl.reference.rounding import PERIOD

each_backend = pytest.mark.parametrize(
    "target", ["reference", "cpu-baseline", "cpu-avx512", "triton"], indirect=True
)


def rounded(target, weight, name="w", **options):
    return narrow(weight.to(target.device), name, backend=target.name, **options).cpu()


@each_backend
def test_every_bfloat16_value_stays_as_it_is(target):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    torch.testing.assert_close(rounded(target, values.float()), values, rtol=0, atol=0, equal_nan=True)


@each_backend
def test_no_nan_becomes_a_number(target):
    bits = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FC00000], dtype=torch.int32).repeat(50)
    assert rounded(target, bits.view(torch.float32)).isnan().all()


@pytest.mark.parametrize("share", [0.01, 0.3, -0.02])
@pytest.mark.parametrize("start", [1.5, -0.09375])
def test_a_share_of_the_spacing_moves_that_share_of_the_weights(start, share):
    spacing = 2.0**-7 if start > 1 else 2.0**-11
    moved = (narrow(torch.full((512, 512), start + share * spacing), "w").double() - start) / spacing
    assert set(moved.unique().tolist()) == {0, 1 if share > 0 else -1}
    assert moved.mean().item() == pytest.approx(share, rel=0.08)
    # No pattern: the error's largest singular value is that of independent noise.
    error = moved - moved.mean()
    assert torch.linalg.matrix_norm(error, 2) < 1.3 * 2 * 512**0.5 * error.std()


@each_backend
def test_it_depends_on_the_name_and_the_index_alone(target):
    weight = torch.randn(PERIOD // 48 + 9, 48)
    expected = narrow(weight, "w", backend="reference")
    assert (expected.float() - weight).abs().le(weight.abs() * 2.0**-7).all()
    assert torch.equal(rounded(target, weight), expected)
    assert torch.equal(rounded(target, weight[:7].T.contiguous().T), expected[:7])
    assert not torch.equal(rounded(target, weight[:7], "other"), expected[:7])
    wider = torch.zeros(7, 100, dtype=torch.bfloat16, device=target.device)
    rounded(target, weight[:7] / 4, out=wider[:, 3:51], scale=4.0)
    assert torch.equal(wider.cpu(), torch.nn.functional.pad(expected[:7], (3, 49)))


def test_the_offsets_never_change():
    """Saved models and resumed runs depend on them."""
    bits = narrow(torch.full((4096,), 1 + 2.0**-8), "model.norm.weight").view(torch.int16) & 1
    assert (bits * torch.arange(4096)).sum().item() == 4207217
