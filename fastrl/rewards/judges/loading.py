"""Find the judge that a command line or a config file names."""

import inspect
import os

from fastrl.rewards.judges.base import Judge
from fastrl.rewards.judges.function import FunctionJudge
from fastrl.rewards.judges.labels import LabelStore, Remembering
from fastrl.rewards.judges.person import PersonJudge
from fastrl.rewards.judges.reward import RewardJudge
from fastrl.rewards.loading import load_reward, names_a_model
from fastrl.user_code.importing import import_object, is_import_path


def load_judge(spec: str, labels: str | os.PathLike[str] | None = None, device: str = "auto") -> Judge:
    """With `labels`, a file, the judge is `Remembering`. Raises ValueError."""
    if labels is None:
        return _load(spec, device)
    store = LabelStore(labels)  # a bad file fails before a model is loaded
    return Remembering(_load(spec, device), store)


def _load(spec: str, device: str) -> Judge:
    kind, colon, rest = spec.partition(":")
    if kind == "person":
        return PersonJudge(source=spec)
    if kind == "reward" and colon:
        return RewardJudge(load_reward(rest, device), bradley_terry=False, source=spec)
    if names_a_model(spec):
        model = load_reward(spec, device)
        return model if isinstance(model, Judge) else RewardJudge(model)
    if not is_import_path(spec):
        raise ValueError(
            f'judge {spec!r}: expected "file.py:function", "package.module:function", "reward:REWARD", '
            '"model:NAME", "classifier:NAME", "llm:NAME" or "person"'
        )
    found = import_object(spec, "judge")
    if inspect.isclass(found):
        raise ValueError(f"judge {spec!r} is a class; make an instance in the module and name that")
    if isinstance(found, Judge):
        return found
    if not callable(found):
        raise ValueError(f"judge {spec!r} is a {type(found).__name__}, not a function or a Judge")
    return FunctionJudge(found, source=spec)
