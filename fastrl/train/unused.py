"""Settings that others leave with no effect.

They get a warning and no error, as a recipe's must be allowed to stay when a flag turns their part off.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from fastrl.algorithms import ALGORITHMS
from fastrl.train.settings.base import RunSettings

Values = Mapping[str, Any]
WITH_CRITIC = [name for name, algorithm in ALGORITHMS.items() if algorithm.critic]


def _is_baseline(values: Values) -> bool:
    return values["sea_mode"] in ("passive", "offline")


# The settings, when they have no effect, and the end of a sentence that says so.
RULES: list[tuple[str, Callable[[Values], object], str]] = [
    ("lora_alpha", lambda v: not v["lora_rank"], "without lora_rank"),
    ("eval_every eval_samples eval_temperature", lambda v: not v["eval_size"], "with eval_size 0"),
    ("epochs", lambda v: "batch_size" in v and v["steps"] is not None, "once steps is given"),
    ("sft_episodes sft_learning_rate sft_data", lambda v: not v["sft_steps"], "without sft_steps"),
    ("reward_epochs reward_learning_rate", lambda v: not v["reward_pairs"], "without reward_pairs"),
    ("reward_weights reward_timeout", lambda v: not v["reward"], "without a reward function"),
    ("target_every", lambda v: v["target_score"] is None, "without target_score"),
    ("kl_horizon", lambda v: not v["kl_target"], "without kl_target"),
    ("clip clip_high importance_cap kl_target", lambda v: v["algorithm"] == "sea", "in sea"),
    (
        "lam value_coef value_clip value_learning_rate",
        lambda v: v["algorithm"] not in WITH_CRITIC,
        f"without a critic ({', '.join(WITH_CRITIC)})",
    ),
    (
        "judge_share burn_in ensemble_size ensemble_updates ensemble_learning_rate",
        _is_baseline,
        "in sea's baselines, which have no ensemble",
    ),
    (
        "group_size",
        lambda v: _is_baseline(v) and v["group_size"] not in (2, 20),  # 20 is sea's default
        "in sea's baselines, which sample two answers",
    ),
    ("algorithm group_size temperature epochs kl_coef", lambda v: v.get("supervised"), "when supervised"),
]


def warn_of_unused(config: RunSettings) -> None:
    """In a sequence of tasks, only of those that no task has a use for."""
    fields, tasks = type(config).model_fields, getattr(config, "tasks", ()) or [{}]
    stages = [vars(config) | {key.replace("-", "_"): x for key, x in task.items()} for task in tasks]
    for names, applies, why in RULES:
        unused = []
        for name in filter(fields.__contains__, names.split()):
            changed = [stage for stage in stages if stage[name] != fields[name].default]
            if changed and all(map(applies, changed)):
                unused.append(name)
        if unused:
            message = f"{', '.join(unused)} {'have' if unused[1:] else 'has'} no effect {why}"
            warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=3)
