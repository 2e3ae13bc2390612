"""Warns of settings that others leave with no effect.

They are no error, as a recipe's settings must be allowed to stay when a flag turns their part off.
"""

import warnings
from collections import defaultdict

from fastrl.config.base import Settings, traits


def warn_of_unused(config: Settings) -> None:
    """In a sequence of tasks, it warns only of those that no task has a use for."""
    stages = [vars(config) | task for task in getattr(config, "tasks", ()) or [{}]]
    unused = defaultdict(list)
    for name, field in type(config).model_fields.items():
        changed = [stage for stage in stages if stage[name] != field.get_default(call_default_factory=True)]
        for case in traits(type(config), name).unused:
            if changed and all(map(case.holds, changed)):
                unused[case.why].append(name)
    for why, names in unused.items():
        message = f"{', '.join(names)} {'have' if names[1:] else 'has'} no effect {why}"
        warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=3)
