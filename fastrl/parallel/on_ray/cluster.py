"""Starting a Ray cluster on this machine, or joining one."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import torch

QUIET = {"logging_level": "ERROR", "log_to_driver": False}
CONNECT_SECONDS = 10


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ImportError("rollout_workers needs Ray: pip install '.[ray]'") from error
    return ray


@contextlib.contextmanager
def connected(
    address: str | None, workers: int, cpus: int, device: torch.device, **options: Any
) -> Iterator[None]:
    """If the program has called `ray.init` itself, that cluster is used, and left running."""
    ray = import_ray()
    if ray.is_initialized():
        yield
        return
    try:
        with _keeping_sigterm():
            if address in (None, "local"):
                _start(ray, workers * cpus, _spare_gpus(device, workers), options)
            else:
                _join(ray, str(address))
        yield
    finally:
        ray.shutdown()


def _start(ray: Any, cpus: int, gpus: list[str], options: dict[str, Any]) -> None:
    """Starts a cluster on the loopback address, which calls nobody."""
    from ray._private import node, ray_constants

    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        # At Ray's default of 15, anything else on the machine starves the workers that the learner waits for.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
    }
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # With no dashboard and no statistics this process still starts, and queries clouds' metadata servers.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        ray.init("local", num_cpus=cpus, num_gpus=len(gpus), include_dashboard=False, **QUIET | options)


def _join(ray: Any, address: str) -> None:
    if address != "auto":  # Ray would go on trying for minutes
        try:
            place = urlsplit(address if "://" in address else f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError("expected HOST:PORT or auto")
            socket.create_connection((place.hostname, place.port), CONNECT_SECONDS).close()
        except (OSError, ValueError) as error:
            raise ConnectionError(f"cannot reach Ray at {address!r}: {error}") from None
    try:
        ray.init(address, **QUIET)
    except Exception as error:
        raise ConnectionError(f"cannot join the Ray cluster at {address!r}: {error}") from error


def _spare_gpus(device: torch.device, workers: int) -> list[str]:
    """Ray does not know about the learner, and would give its GPU to a worker."""
    if device.type != "cuda":
        return []
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if count <= workers:
        raise ValueError(f"the learner and {workers} rollout_workers need a GPU each, and there are {count}")
    names = visible.split(",") if visible else list(map(str, range(count)))
    return [name for index, name in enumerate(names[:count]) if index != device.index]


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray's own handler would exit in the middle of an update."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
