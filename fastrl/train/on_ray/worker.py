"""A rollout worker. A request holds all that decides its result, so a new worker can take over any."""

import contextlib
import functools
import os
import pickle
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastrl.engine import SamplingParams
from fastrl.models import lora
from fastrl.models.loading import load_model, resolve_device
from fastrl.rollout.collector import Collector, Rollout
from fastrl.train import setup, tasks
from fastrl.train.config import TrainConfig
from fastrl.train.on_ray.cluster import import_ray
from fastrl.train.on_ray.weights import as_tensors
from fastrl.types import Problem


class Blueprint(NamedTuple):
    config: TrainConfig
    functions: bytes  # the rewards and the environment that were given in Python, pickled
    example: Problem
    folder: str  # where the learner runs, and ...
    import_path: list[str]  # ... where it finds modules


class Request(NamedTuple):
    problems: Sequence[Problem]
    params: SamplingParams
    step: int
    version: int
    weights: Any  # a reference into the object store, which Ray leaves unresolved in here


class Reply(NamedTuple):
    rollout: Rollout
    seconds: float
    warnings: list[str]
    process: str  # changes when the worker is replaced


class Worker:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._name = blueprint, os.urandom(8).hex()

    def collect(self, request: Request) -> Reply:
        with warnings.catch_warnings(record=True) as caught:
            collector, start = self._collector, time.perf_counter()
            if collector.engine.version != request.version:
                collector.engine.update_weights(as_tensors(import_ray().get(request.weights)))
                collector.engine.version = request.version
            steps = self._blueprint.config.steps
            rollout = collector.collect(request.problems, request.params, request.step, steps)
        return Reply(rollout, time.perf_counter() - start, [str(w.message) for w in caught], self._name)

    @functools.cached_property
    def _collector(self) -> Collector:
        """Made on first use: an error in `__init__` would look to the learner like a death."""
        config, functions, example, folder, import_path = self._blueprint
        with contextlib.suppress(OSError):  # another machine may not have it
            os.chdir(folder)
        sys.path += [entry for entry in import_path if entry not in sys.path]
        torch.set_num_threads(config.worker_cpus)
        rewards, env = pickle.loads(functions)
        scorer, make_env = tasks.make_scorer(config, rewards, example), tasks.env_factory(config, env)
        # Only an adapter needs the weights to be kept, as what it is added to.
        model = load_model(config.model, torch.float32 if config.lora_rank else "auto")
        if config.lora_rank:  # before the engine sizes its cache by what is free
            model.to(resolve_device(config.device))
        with warnings.catch_warnings(action="ignore"):  # the learner's own engine has given them
            collector = setup.make_collector(config, model, scorer, make_env)
        if config.lora_rank:
            lora.add_adapter(model, config.lora_rank, config.lora_alpha, config.lora_targets)
        collector.engine.version = -1
        return collector
