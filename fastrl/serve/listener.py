"""A socket, and uvicorn on a thread of its own."""

import ipaddress
import socket
import threading
from typing import Any

import uvicorn

CLOSING_SECONDS = 2  # for responses to drain
KEEP_ALIVE_SECONDS = 600  # longer than clients keep a connection, or one would close under their next request


def is_loopback(host: str) -> bool:
    """Judged without a look-up, so any name but localhost counts as outside."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def bind(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit this. Without it, a body waits 40 ms for the client to acknowledge the headers.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening


class Listener:
    """Serves `app` on a bound socket from now until `close`."""

    def __init__(self, app: Any, listening: socket.socket) -> None:
        host, port = listening.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            app,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=4096,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=CLOSING_SECONDS,
        )
        config.load()  # here, where its errors are seen
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=[[listening]], name="fastrl-http", daemon=True
        )
        self._thread.start()

    def close(self, wait: bool = True) -> None:
        self._server.should_exit = True
        if wait:
            self._thread.join(2 * CLOSING_SECONDS)
