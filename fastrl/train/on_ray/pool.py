"""Shares a batch of problems among the workers, and puts their episodes back together."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastrl.rollout.arena import from_episode
from fastrl.rollout.collector import Collector, Rollout
from fastrl.train.on_ray.cluster import import_ray
from fastrl.train.on_ray.worker import Blueprint, Reply, Request, Worker
from fastrl.types import Problem

RETRIES = 3  # of a request whose worker died. One that raised an error is never tried again

Pending = list[tuple[list[int], Any]]  # for each worker: the numbers of its problems, and its future reply


def start_workers(blueprint: Blueprint) -> list[Any]:
    ray, config = import_ray(), blueprint.config
    cpus, gpus = config.worker_cpus, int(config.device == "cuda")
    for resource, each in {"CPU": cpus, "GPU": gpus}.items():
        needed, total = each * config.rollout_workers, ray.cluster_resources().get(resource, 0)
        if needed > total:  # it may yet grow
            message = f"the workers need {needed} {resource}s, and the Ray cluster has {total:g}: waiting"
            warnings.warn(f"fastrl: {message}", RuntimeWarning, stacklevel=2)
    # Each call sets its own limit. With none here, a call made during a restart would fail instead of wait.
    actor = ray.remote(num_cpus=cpus, num_gpus=gpus, max_restarts=-1, max_task_retries=-1)(Worker)
    return [actor.remote(blueprint) for _ in range(config.rollout_workers)]


class Pool:
    def __init__(self, blueprint: Blueprint, local: Collector) -> None:
        self._ray, self._workers = import_ray(), start_workers(blueprint)
        self._local, self._plays = local, local.make_env is not None
        self._processes: dict[int, str] = {}
        self._warned: set[str] = set()

    def send(self, request: Request) -> Pending:
        """Each episode gets the random stream that it would have in one process."""
        pending = []
        for worker, share in zip(self._workers, self._shares(request.problems), strict=False):
            params = from_episode(request.params, share[0] * request.params.n if self._plays else 0)
            part = request._replace(problems=[request.problems[i] for i in share], params=params)
            pending.append((share, worker.collect.options(max_task_retries=RETRIES).remote(part)))
        return pending

    def _shares(self, problems: Sequence[Problem]) -> list[list[int]]:
        """Equal prompts stay together, where the engine gives each of them samples of its own."""
        bundles = defaultdict(list)
        for number, problem in enumerate(problems):
            bundles[number if self._plays else ascii(problem.prompt)].append(number)
        parts, count = list(bundles.values()), min(len(self._workers), len(bundles))
        bounds = [len(parts) * i // count for i in range(count + 1)]
        return [sorted(itertools.chain(*parts[start:end])) for start, end in itertools.pairwise(bounds)]

    def receive(self, pending: Pending) -> Rollout:
        replies = [self._reply(index, future) for index, (_, future) in enumerate(pending)]
        parts = [
            rollout._replace(trajectories=[replace(t, group=share[t.group]) for t in rollout.trajectories])
            for (share, _), (rollout, *_) in zip(pending, replies, strict=True)
        ]
        trajectories, metrics = self._local.joined(parts)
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
