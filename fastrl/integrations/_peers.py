"""The releases whose internals the drop-ins were tested against, and a way to patch them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from types import FunctionType, ModuleType
from typing import Any

KNOWN = {"trl": "1.20.0", "verl": "0.9.1", "openrlhf": "0.11.2", "torchrl": "0.15.0"}

Function = Callable[..., Any]
Namespace = dict[str, Any]


def require(peer: str) -> None:
    """Raises ImportError unless the known release of `peer` is installed."""
    try:
        found = metadata.version(peer).partition("+")[0]  # what follows names a build, such as "cpu"
    except metadata.PackageNotFoundError:
        found = None
    if found != KNOWN[peer]:
        state = "it is not installed" if found is None else f"{found} is installed, which may work otherwise"
        raise ImportError(
            f"this drop-in was tested against {peer} {KNOWN[peer]}, and {state}: "
            f"pip install {peer}=={KNOWN[peer]}"
        )


class Patch:
    """Puts functions in the place of a peer's own, wherever those have been imported or registered."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._originals: dict[Function, Function] = {}
        self._places: list[tuple[Namespace, str]] = []

    def apply(self, module: ModuleType, ours: Iterable[Function], *registries: Namespace) -> None:
        """Replaces the functions of `module` that have the same names as `ours`."""
        pairs = {getattr(module, function.__name__): function for function in ours}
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
