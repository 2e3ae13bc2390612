"""TRL's names on fastrl's engine and kernels."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from fastrl.integrations._peers import agrees, installed
from fastrl.integrations.trl._functions import entropy_from_logits, selective_log_softmax

if TYPE_CHECKING:
    from trl import DPOConfig, GRPOConfig, RLOOConfig

    from fastrl.integrations.trl._rollout import rollout_func
    from fastrl.integrations.trl._trainers import DPOTrainer, GRPOTrainer, RLOOTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "entropy_from_logits",
    "rollout_func",
    "selective_log_softmax",
]


def __getattr__(name: str) -> Any:
    # On first use, so that the two functions work beside any TRL, or none.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    version = installed("trl")
    if name.endswith("Trainer"):
        return _trainer(name, version)
    return getattr(
        importlib.import_module("trl" if name.endswith("Config") else f"{__name__}._rollout"), name
    )


@functools.cache
def _trainer(name: str, version: str) -> Any:
    """Beside an untested release, ours must first agree with TRL's own, which otherwise takes its place."""

    def ours() -> Any:
        return getattr(importlib.import_module(f"{__name__}._trainers"), name)

    def check() -> None:
        importlib.import_module(f"{__name__}._agreement").compare(ours())

    return ours() if agrees("trl", name, check) else getattr(importlib.import_module("trl"), name)
