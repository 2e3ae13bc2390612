"""A pytest plugin that makes the `cuda` backend run a host build of its kernels, on CPU tensors."""

import importlib.util
import os
import sys

import pytest


def pytest_configure():
    spec = importlib.util.spec_from_file_location("fastrl._cuda", os.environ["CUDA_HOST_MODULE"])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from fastrl.ops.backends import cuda

    cuda.obstacle = lambda device: None
    cuda._launch = lambda kernel, *args: kernel(0, *args)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = [
        item for item in items if hasattr(item, "callspec") and item.callspec.params.get("target") == "cuda"
    ]
