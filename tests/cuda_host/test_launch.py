"""What the backend tells a kernel about the device and the stream, with stand-ins for both."""

import contextlib
import runpy
import sys
from unittest.mock import Mock

import pytest
import torch


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastrl._cuda", Mock())
    monkeypatch.delitem(sys.modules, "fastrl.ops.backends.cuda", raising=False)
    return runpy.run_module("fastrl.ops.backends.cuda")


def test_a_kernel_runs_on_its_tensors_device_and_current_stream(backend, monkeypatch):
    events = []

    @contextlib.contextmanager
    def device(index):
        events.append(f"enter {index}")
        yield
        events.append("restore")

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 700 + index, raising=False)
    backend["_native"].gae.side_effect = lambda stream, *_: events.append(f"stream {stream}")
    backend["gae"](Mock(get_device=lambda: 3))
    assert events == ["enter 3", "stream 703", "restore"]


def test_host_memory_never_reaches_a_kernel(backend):
    with pytest.raises(ValueError, match="take CUDA tensors, not cpu ones"):
        backend["gae"](torch.zeros(1, 1))
    backend["_native"].gae.assert_not_called()
