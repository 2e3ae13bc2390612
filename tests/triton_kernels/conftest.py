import pytest
import torch

from fastrl.ops import backends


@pytest.fixture
def device():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if reason := backends.obstacle("triton", device):
        pytest.skip(reason)
    return device


@pytest.fixture
def kernels(device):
    return backends.kernels("triton")
