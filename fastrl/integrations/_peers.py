"""Checks that a peer still computes what a drop-in does, and patches it."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata, util
from inspect import signature
from types import FunctionType, ModuleType
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

# The oldest and the newest release that the tests run against.
TESTED = {
    "trl": ("1.9.0", "1.20.0"),
    "verl": ("0.9.1", "0.9.1"),
    "openrlhf": ("0.11.2", "0.11.2"),
    "torchrl": ("0.15.0", "0.15.0"),
}

Function = Callable[..., Any]
Namespace = dict[str, Any]
Calls = Callable[[], Iterable[Namespace]]  # gives the arguments to compare two functions on


def installed(peer: str) -> str:
    """Returns the peer's version, or raises ImportError."""
    try:
        return metadata.version(peer).partition("+")[0]  # what follows names a build, such as "cpu"
    except metadata.PackageNotFoundError:
        raise ImportError(f"this drop-in needs {peer}, which is not installed: pip install {peer}") from None


def agrees(peer: str, name: str, check: Callable[[], object]) -> bool:
    """Beside an untested release, runs a comparison with the peer's own code, and warns if it fails."""
    version, (oldest, newest) = installed(peer), map(Version, TESTED[peer])
    try:
        if not oldest <= Version(version) <= newest:
            check()
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        message = f"{name} is left to {peer} {version}, with which ours does not agree ({cause})"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=3)
        return False
    return True


def compare(ours: Function, theirs: Function, calls: Iterable[Namespace]) -> None:
    """Raises an error unless the two take the same arguments, and give the same results in these calls."""
    mine, other = ([(p.name, p.default) for p in signature(f).parameters.values()] for f in (ours, theirs))
    if mine != other:
        raise TypeError(f"its parameters are {', '.join(name for name, _ in other)}")
    for call in calls:
        results = (function(**copy.deepcopy(call)) for function in (ours, theirs))  # some work in place
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_dtype=False)


def device_for_logits() -> str:
    """verl and OpenRLHF score logits with flash-attn where it is installed, and that needs a GPU."""
    return "cuda" if util.find_spec("flash_attn") and torch.cuda.is_available() else "cpu"


def examples(*shape: int, count: int) -> list[Tensor]:
    """Returns random tensors to compare on, and leaves torch's own generator alone."""
    return [*torch.randn(count, *shape, generator=torch.Generator().manual_seed(0), device="cpu")]


class Patch:
    """Puts functions in the place of a peer's own, wherever those have been imported or registered."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._originals: dict[Function, Function] = {}
        self._places: list[tuple[Namespace, str]] = []

    def apply(self, module: ModuleType, ours: Mapping[Function, Calls], *registries: Namespace) -> None:
        """Replaces those functions of `module` that have the names of `ours`, and agree with them."""

        def check(function: Function) -> None:
            compare(function, getattr(module, function.__name__), ours[function]())

        agreed = [f for f in ours if agrees(self._peer, f.__name__, functools.partial(check, f))]
        pairs = {getattr(module, function.__name__): function for function in agreed}
        pairs = {theirs: function for theirs, function in pairs.items() if theirs is not function}
        self._originals |= {function: theirs for theirs, function in pairs.items()}
        for registry in registries:
            self._replace(registry, list(registry), pairs)
        names = [function.__name__ for function in pairs.values()]
        for package, namespace in _modules():
            # Outside the peer, an alias is most likely there to keep hold of the original.
            self._replace(namespace, list(namespace) if package == self._peer else names, pairs)

    def undo(self) -> None:
        places, self._places = self._places, []
        for namespace, name in places:
            self._replace(namespace, [name], self._originals)
        for package, namespace in _modules():
            if package == self._peer:  # it may have been imported while the patch was on
                self._replace(namespace, list(namespace), self._originals)
        self._originals, self._places = {}, []

    def _replace(self, namespace: Namespace, names: list[str], pairs: Mapping[Function, Function]) -> None:
        for name in names:
            value = namespace.get(name)
            if type(value) is FunctionType and value in pairs:
                namespace[name] = pairs[value]
                self._places.append((namespace, name))


def _modules() -> Iterator[tuple[str, Namespace]]:
    """The top-level package and the globals of each imported module, without waking the lazy ones."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            yield name.partition(".")[0], object.__getattribute__(module, "__dict__")
