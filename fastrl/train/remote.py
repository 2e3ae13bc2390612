"""Moves a loop's rollouts to workers on Ray."""

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastrl.config.train import TrainConfig
from fastrl.models.loading import find_adapter
from fastrl.parallel.on_ray import cluster
from fastrl.parallel.on_ray.pool import Pool
from fastrl.parallel.on_ray.source import Workers
from fastrl.parallel.on_ray.worker import Blueprint
from fastrl.rollout.collector import Collector
from fastrl.rollout.episode import MakeEnv
from fastrl.run.run import require_one_process
from fastrl.train import setup, tasks
from fastrl.train.loop import Loop
from fastrl.train.rollouts import Rollouts
from fastrl.types import Problem


def preparing(rewards: tasks.Rewards, env: MakeEnv | None, agent: tasks.Agent | None) -> bytes:
    """Pickles what was given in Python. What cannot work fails here, before anything slow."""
    require_one_process("the learner of rollout_workers")
    pickler = cluster.import_ray().cloudpickle
    try:
        return bytes(pickler.dumps((rewards, env, agent)))
    except Exception as error:
        raise ValueError(
            f"the rewards, env or agent given in Python cannot be sent to rollout workers: {error}. "
            "Name them as file.py:name, and each worker loads its own"
        ) from error


def with_workers(
    loop: Loop, config: TrainConfig, task: tasks.Task, functions: bytes, resources: contextlib.ExitStack
) -> Loop:
    """The learner's own engine still evaluates, always on the present weights."""
    learner, source, count, cpus = loop.learner, loop.source, config.rollout_workers, config.worker_cpus
    assert isinstance(source, Rollouts)
    theirs = config.model_copy(update={"device": learner.device.type})
    make = functools.partial(_on_a_worker, theirs, functions, task.problems[0])
    blueprint = Blueprint(make, count, cpus, int(learner.device.type == "cuda"), os.getcwd(), sys.path)
    resources.enter_context(cluster.connected(config.ray_address, count, cpus, learner.device))
    pool = Pool(blueprint, setup.make_collector(config, learner.engine, task))
    resources.callback(pool.close)
    workers: Any = Workers(pool, learner, source.order.batch, config.max_staleness)
    return replace(loop, source=replace(source, collector=workers), extras=[workers])


def _on_a_worker(
    config: TrainConfig, functions: bytes, example: Problem
) -> tuple[Collector, Callable[[Mapping[str, Tensor]], None]]:
    """Returns a worker's collector, and the function that gives its engine the trained weights."""
    rewards, env, agent = pickle.loads(functions)
    scorer = tasks.make_scorer(config, rewards, example)
    task = tasks.Task([], [], scorer, tasks.env_factory(config, env), tasks.load_agent(config, agent))
    if not (config.lora_rank or find_adapter(config.model)):
        engine = setup.load_engine(config)
        return setup.make_collector(config, engine, task), engine.update_weights
    # An adapter needs the weights that it is added to. This learner never takes a step.
    learner = setup.load_learner(config, engine_options=setup.engine_options(config), workload=None)

    def load(weights: Mapping[str, Tensor]) -> None:
        learner.load_state_dict({f"weight/{name}": tensor for name, tensor in weights.items()})

    return setup.make_collector(config, learner.engine, task), load
