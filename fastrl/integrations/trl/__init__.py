"""TRL's names on fastrl's engine and kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from fastrl.integrations._peers import require
from fastrl.integrations.trl._functions import entropy_from_logits, selective_log_softmax

if TYPE_CHECKING:
    from trl import GRPOConfig

    from fastrl.integrations.trl._rollout import rollout_func
    from fastrl.integrations.trl._trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "entropy_from_logits", "rollout_func", "selective_log_softmax"]

_HOMES = {"GRPOConfig": "trl", "GRPOTrainer": f"{__name__}._trainer", "rollout_func": f"{__name__}._rollout"}


def __getattr__(name: str) -> Any:
    # On first use, so that the two functions work beside any TRL, or none.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("trl")
    return getattr(importlib.import_module(_HOMES[name]), name)
