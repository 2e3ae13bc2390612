"""From a config that has a judge to its loop."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastrl.rewards.judges.base import Judge
from fastrl.rewards.judges.function import FunctionJudge
from fastrl.rewards.judges.labels import LabelStore
from fastrl.rewards.judges.loading import load_judge
from fastrl.rewards.judges.person import PersonJudge
from fastrl.train import setup
from fastrl.train.config import TrainConfig
from fastrl.train.judged.loop import JudgedLoop
from fastrl.train.judged.queries import Oracle
from fastrl.train.judged.sea import SeaLearner, SeaLoop
from fastrl.train.learner import Learner
from fastrl.train.run_folder import RunFolder
from fastrl.train.tasks import FROM_PYTHON, Task

GivenJudge = Judge | Callable[..., Any] | str | None
MakeLoop = Callable[[TrainConfig, Task, RunFolder], JudgedLoop]


def naming(config: TrainConfig, judge: GivenJudge) -> TrainConfig:
    """`config`, naming a judge that was given in Python, so that it cannot resume with another."""
    if config.tasks and (config.judge or judge):
        raise ValueError("a sequence of tasks is scored by rewards, and cannot have a judge")
    if judge is None:
        if config.judge is None and config.algorithm in ("sea", "mtpo"):
            raise ValueError(f"{config.algorithm} learns from preferences: name a --judge")
        if config.judge is None and config.labels:
            raise ValueError("labels is the file for a judge's labels: name a --judge")
        if config.judge and config.judge.endswith(FROM_PYTHON):
            raise ValueError(f"the judge {config.judge} must be passed as judge= in Python")
        return config
    name = judge if isinstance(judge, str) else _as_judge(judge).source + FROM_PYTHON
    settings = {key: getattr(config, key) for key in config.model_fields_set}
    settings["judge"] = name
    return type(config)(**settings)  # anew, for the defaults that go with a judge


@contextlib.contextmanager
def judging(config: TrainConfig, given: GivenJudge) -> Iterator[MakeLoop | None]:
    """None without a judge. It is loaded here, so that a wrong name or file fails before anything slow."""
    if config.judge is None:
        yield None
        return
    if config.group_size < 2:
        raise ValueError("a judge compares the samples of a group: group_size must be at least 2")
    shared = LabelStore(config.labels) if config.labels else None
    by_name = given is None or isinstance(given, str)
    judge = load_judge(config.judge, device=config.device) if by_name else _as_judge(given)

    def make_loop(start: TrainConfig, task: Task, run: RunFolder) -> JudgedLoop:
        labels: LabelStore | Path = run.path / "labels.jsonl" if shared is None else shared
        return _make_loop(start, task, Oracle(judge, labels))

    try:
        yield make_loop
    finally:
        if by_name and isinstance(judge, PersonJudge):
            judge.close()


def _as_judge(given: Any) -> Judge:
    if isinstance(given, type) or not (isinstance(given, Judge) or callable(given)):
        raise TypeError(f"judge must be a Judge, a function (prompt, a, b) or a name, not {given!r:.80}")
    return given if isinstance(given, Judge) else FunctionJudge(given)


def _make_loop(config: TrainConfig, task: Task, oracle: Oracle) -> JudgedLoop:
    model, collector, autocast = setup.load_policy(config, task)
    sampling = setup.sampling_params(config, config.group_size, config.temperature)
    if config.algorithm != "sea":
        return JudgedLoop(collector, Learner(model, config, autocast), task, sampling, oracle)
    learner = SeaLearner(model, config, autocast, loss=config.loss, beta=config.beta)
    return SeaLoop(collector, learner, task, sampling, oracle)
