"""The peers themselves, as tests/peers.sh installs them. A test whose peer is absent is skipped."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import inspect
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest

from fastrl.ops.backends import cpu

APART = Path(sys.prefix) / "fastrl-peers"
CLUSTER_ONLY = ("ray", "deepspeed", "flash_attn", "vllm", "aiohttp", "openrlhf.utils.deepspeed")


class Blank(ModuleType):
    """Stands for a package that a peer imports, but that the functions under test never call."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock()


class Blanks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Blank(spec.name)

    def exec_module(self, module):
        pass


@contextlib.contextmanager
def installed_apart(peer, blanks, **modules):
    if not (APART / peer).is_dir():
        pytest.skip(f"{peer} is not installed: run tests/peers.sh")
    pytest.importorskip("peft", reason="run tests/peers.sh")  # before it could mistake a blank for DeepSpeed
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(APART)
        # math-verify needs another release of this parser than omegaconf does.
        others = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("antlr4")}
        try:
            with mock.patch.object(sys, "meta_path", [Blanks(blanks), *sys.meta_path]):
                found = {alias: importlib.import_module(name) for alias, name in modules.items()}
        finally:
            for name, module in list(sys.modules.items()):
                if type(module) is Blank or name.startswith("antlr4"):
                    del sys.modules[name]
            sys.modules.update(others)
        yield SimpleNamespace(**found)


@pytest.fixture(scope="module")
def verl():
    with installed_apart(
        "verl",
        ["ray"],
        functional="verl.utils.torch_functional",
        algos="verl.trainer.ppo.core_algos",
        config="verl.workers.config",
    ) as modules:
        yield modules


@pytest.fixture(scope="module")
def openrlhf():
    with installed_apart(
        "openrlhf",
        CLUSTER_ONLY,
        utils="openrlhf.models.utils",
        actor="openrlhf.models.actor",
        maker="openrlhf.trainer.ppo_utils.experience_maker",
    ) as modules:
        yield modules


@pytest.fixture
def same_signature():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    return lambda ours, theirs: parameters(ours) == parameters(theirs)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The names of the native CPU kernels that have run."""
    calls = []

    def spy(name):
        kernel = getattr(cpu, name)
        return lambda *arguments: calls.append(name) or kernel(*arguments)

    for name in ("logprobs_forward", "logprobs_backward", "gae", "policy_loss", "tree_attention_forward"):
        monkeypatch.setattr(cpu, name, spy(name))
    return calls
