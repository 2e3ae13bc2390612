"""From a config that has rollout workers to its loop."""

import contextlib
import os
import sys
from collections.abc import Callable

from fastrl.rollout.episode import MakeEnv
from fastrl.train import distributed, setup
from fastrl.train.config import TrainConfig
from fastrl.train.on_ray import cluster
from fastrl.train.on_ray.loop import RayLoop
from fastrl.train.on_ray.pool import Pool
from fastrl.train.on_ray.worker import Blueprint
from fastrl.train.tasks import Rewards, Task


def loop_maker(rewards: Rewards, env: MakeEnv | None) -> Callable[[TrainConfig, Task], RayLoop]:
    """What cannot work fails here, before anything slow."""
    distributed.require_one_process("the learner of rollout_workers")
    pickler = cluster.import_ray().cloudpickle
    try:
        functions = pickler.dumps((rewards, env))
    except Exception as error:
        raise ValueError(
            f"the rewards or env given in Python cannot be sent to rollout workers: {error}. "
            "Name them as file.py:name, and each worker loads its own"
        ) from error

    def make_loop(config: TrainConfig, task: Task) -> RayLoop:
        local = setup.make_loop(config, task)
        device = local.learner.device
        theirs = config.model_copy(update={"device": device.type})
        blueprint = Blueprint(theirs, functions, task.problems[0], os.getcwd(), sys.path)
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                cluster.connected(config.ray_address, config.rollout_workers, config.worker_cpus, device)
            )
            pool = stack.enter_context(contextlib.closing(Pool(blueprint, local.collector)))
            return RayLoop(local, pool, stack.pop_all())

    return make_loop
