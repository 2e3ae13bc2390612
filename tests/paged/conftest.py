import pytest

from fastrl.ops import backends
from fastrl.reference import paged


@pytest.fixture
def kernels(target):
    if target.name == "cpu":
        pytest.skip("the CPU engine has its own attention kernel")
    return paged if target.name == "reference" else backends.kernels(target.name)
