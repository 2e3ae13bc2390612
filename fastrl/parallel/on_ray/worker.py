"""A rollout worker. A request holds all that decides its result, so a new worker can take over any."""

import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fastrl.parallel.on_ray.cluster import import_ray
from fastrl.parallel.on_ray.weights import as_tensors
from fastrl.parallel.rollouts import Share
from fastrl.rollout.collector import Collector, Rollout

Equipment = tuple[Collector, Callable[[Mapping[str, torch.Tensor]], None]]  # and how to load its weights


class Blueprint(NamedTuple):
    make: Callable[[], Equipment]
    workers: int
    cpus: int  # for each worker
    gpus: int
    folder: str  # where the learner runs
    import_path: list[str]  # where the learner finds modules


class Request(NamedTuple):
    share: Share
    step: int
    max_steps: int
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
            (collector, load), start = self._equipment, time.perf_counter()
            if collector.engine.version != request.version:
                load(as_tensors(import_ray().get(request.weights)))
                collector.engine.version = request.version
            rollout = request.share.collect(collector, request.step, request.max_steps)
        return Reply(rollout, time.perf_counter() - start, [str(w.message) for w in caught], self._name)

    @functools.cached_property
    def _equipment(self) -> Equipment:
        """It is made on first use: an error in `__init__` would look to the learner like a death."""
        with contextlib.suppress(OSError):  # another machine may not have it
            os.chdir(self._blueprint.folder)
        sys.path += [entry for entry in self._blueprint.import_path if entry not in sys.path]
        torch.set_num_threads(self._blueprint.cpus)
        with warnings.catch_warnings(action="ignore"):  # the learner has given the same
            collector, load = self._blueprint.make()
        collector.engine.version = -1
        return collector, load
