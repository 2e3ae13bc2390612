"""Shares a batch of problems among the workers, and puts their episodes back together."""

import warnings
from collections.abc import Sequence
from typing import Any

from fastrl.engine import SamplingParams
from fastrl.parallel.on_ray.cluster import import_ray
from fastrl.parallel.on_ray.worker import Blueprint, Reply, Request, Worker
from fastrl.parallel.rollouts import prompts_of, shares
from fastrl.rollout.collector import Collector, Rollout
from fastrl.types import Problem

RETRIES = 3  # of a request whose worker died. One that raised an error is never tried again

Pending = list[Any]  # the future reply of each worker that has a share


def start_workers(blueprint: Blueprint) -> list[Any]:
    ray, cpus, gpus = import_ray(), blueprint.cpus, blueprint.gpus
    for resource, each in {"CPU": cpus, "GPU": gpus}.items():
        needed, total = each * blueprint.workers, ray.cluster_resources().get(resource, 0)
        if needed > total:  # it may yet grow
            message = f"the workers need {needed} {resource}s, and the Ray cluster has {total:g}: waiting"
            warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
    # Each call sets its own limit. With none here, a call made during a restart would fail instead of wait.
    actor = ray.remote(num_cpus=cpus, num_gpus=gpus, max_restarts=-1, max_task_retries=-1)(Worker)
    return [actor.remote(blueprint) for _ in range(blueprint.workers)]


class Pool:
    def __init__(self, blueprint: Blueprint, local: Collector) -> None:
        self._ray, self._workers = import_ray(), start_workers(blueprint)
        self._local = local
        self._processes: dict[int, str] = {}
        self._warned: set[str] = set()

    def __len__(self) -> int:
        return len(self._workers)

    def send(self, problems: Sequence[Problem], params: SamplingParams, *rest: Any) -> Pending:
        """`rest` is what a `Request` holds after its share."""
        parts = shares(problems, params, len(self), prompts_of(self._local, problems))
        return [
            worker.collect.options(max_task_retries=RETRIES).remote(Request(share, *rest))
            for worker, share in zip(self._workers, parts, strict=False)
        ]

    def receive(self, pending: Pending) -> Rollout:
        replies = [self._reply(index, future) for index, future in enumerate(pending)]
        trajectories, metrics = self._local.joined([reply.rollout for reply in replies])
        metrics.pop("scoring_seconds", None)  # it is no part of the learner's step
        seconds = max(reply.seconds for reply in replies)
        speed = sum(len(t.logprobs) for t in trajectories) / seconds
        return Rollout(trajectories, metrics | {"worker_seconds": seconds, "tokens_per_second": speed})

    def _reply(self, index: int, future: Any) -> Reply:
        try:
            reply: Reply = future.future().result()  # unlike ray.get, it lets our signal handlers through
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except self._ray.exceptions.RayError as error:
            reason = str(error).strip().partition("\n")[0]
            raise ChildProcessError(
                f"rollout worker {index} and its replacements died on one batch, perhaps out of memory "
                f"or in a reward function or environment. Ray says: {reason}"
            ) from error
        messages = [message for message in reply.warnings if message not in self._warned]
        self._warned.update(messages)
        if self._processes.get(index, reply.process) != reply.process:
            messages.append(f"fastrl: rollout worker {index} died, and a new one has taken over its work")
        self._processes[index] = reply.process
        for message in messages:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return reply

    def close(self) -> None:
        for worker in self._workers:
            self._ray.kill(worker)
