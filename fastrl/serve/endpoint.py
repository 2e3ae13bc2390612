"""The client's side of an endpoint. It needs no torch, so that an agent can run in the worker process."""

import os
import urllib.request
from dataclasses import dataclass, field

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Endpoint:
    """All that an OpenAI client needs to know."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


def bypass_proxies() -> None:
    """Where the environment names a proxy, HTTP clients would send it even their calls to loopback."""
    proxies = urllib.request.getproxies_environment()
    exempt = [host.strip() for host in proxies.get("no", "").split(",") if host.strip()]
    if proxies.keys() & {"http", "all"} and not {"*", LOOPBACK} & {*exempt}:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*exempt, LOOPBACK])
