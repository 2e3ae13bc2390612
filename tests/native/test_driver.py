import pytest
import torch
from native.remote import DriverDied

from fastrl.ops.backends import cpu


@pytest.mark.parametrize("level", ["baseline", "avx2", "avx512"])
def test_reading_one_number_past_a_tensor_is_caught(install, level):
    x, y = torch.randn(2, 35), torch.empty(2, 35)
    with install(f"sanitized-{level}"):
        with pytest.raises(DriverDied, match="heap-buffer-overflow"):
            cpu.add_norm_forward(x, None, torch.ones(34), None, y, 0.0)
        cpu.add_norm_forward(x, None, torch.ones(35), None, y, 0.0)
    torch.testing.assert_close(y, x / x.square().mean(1, keepdim=True).sqrt())
