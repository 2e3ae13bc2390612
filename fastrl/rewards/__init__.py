"""Reward functions in TRL's calling convention, reward models, and judges of which answer is better."""

import importlib
from typing import TYPE_CHECKING, Any

from fastrl.rewards.judges.base import Judge, Pair
from fastrl.rewards.judges.function import FunctionJudge
from fastrl.rewards.judges.group_reward import preference_reward
from fastrl.rewards.judges.labels import LabelStore, Remembering
from fastrl.rewards.judges.person import PersonJudge
from fastrl.rewards.judges.reward import RewardJudge
from fastrl.rewards.loading import load_judge
from fastrl.rewards.scoring import RewardError
from fastrl.rewards.verifier import math_reward

if TYPE_CHECKING:
    from fastrl.rewards.judges.language_model import LanguageModelJudge
    from fastrl.rewards.reward_model import RewardModel

__all__ = [
    "FunctionJudge",
    "Judge",
    "LabelStore",
    "LanguageModelJudge",
    "Pair",
    "PersonJudge",
    "Remembering",
    "RewardError",
    "RewardJudge",
    "RewardModel",
    "load_judge",
    "math_reward",
    "preference_reward",
]

_NEED_TORCH = {"LanguageModelJudge": "judges.language_model", "RewardModel": "reward_model"}


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
