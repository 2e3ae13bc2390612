"""An engine behind OpenAI's HTTP interface, for clients and for agents in training."""

import importlib.util
from typing import TYPE_CHECKING, Any

if missing := [name for name in ("starlette", "uvicorn") if not importlib.util.find_spec(name)]:
    raise ImportError(f"the endpoint needs {' and '.join(missing)}: pip install 'fastrl-engine[serve]'")

from fastrl.serve.endpoint import Endpoint

if TYPE_CHECKING:
    from fastrl.serve.server import Server

__all__ = ["Endpoint", "Server"]


def __getattr__(name: str) -> Any:
    if name == "Server":  # on first use, so that an agent's `Endpoint` does not bring torch with it
        return importlib.import_module("fastrl.serve.server").Server
    raise AttributeError(f"module 'fastrl.serve' has no attribute {name!r}")
