"""A Chromium that can connect to some hosts only.

Playwright's `route` is not asked about the later hops of a redirect, so the rule lies lower, in Chromium's
network stack: everything is sent to a proxy that takes no connection, and the allowed hosts bypass it.
"""

import contextlib
import os
import re
import shutil
import socket
import warnings
from collections.abc import AsyncIterator, Iterable
from typing import Any

REFUSED = "ERR_PROXY_CONNECTION_FAILED"
PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_HOST = re.compile(r"(?:(?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(?::[0-9]{1,5})?")


def checked_hosts(hosts: Iterable[str]) -> list[str]:
    """Nothing else may pass: Chromium's bypass list has a language of its own."""
    checked = [host.strip().lower() for host in ([hosts] if isinstance(hosts, str) else hosts)]
    for host in checked or [""]:
        if not _HOST.fullmatch(host):
            raise ValueError(
                f"browser: {host!r} is not a host such as example.org, *.example.org or localhost:8000"
            )
    return checked


@contextlib.asynccontextmanager
async def confined_chromium(hosts: list[str], executable: str | None) -> AsyncIterator[Any]:
    from playwright.async_api import Error, async_playwright

    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))  # held, so that nobody else can listen there
        flags = [
            f"--proxy-server=http://127.0.0.1:{dead_end.getsockname()[1]}",
            f"--proxy-bypass-list={';'.join(['<-loopback>', *hosts])}",  # local hosts get no free pass
            # WebRTC would send UDP past a proxy. Chromium's builds differ in the flag's name.
            "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
            "--webrtc-ip-handling-policy=disable_non_proxied_udp",
        ]
        async with async_playwright() as playwright:
            chromium = playwright.chromium
            options: dict[str, Any] = {"executable_path": executable or _find(chromium), "args": flags}
            try:
                browser = await chromium.launch(chromium_sandbox=True, **options)
            except Error:
                browser = await chromium.launch(chromium_sandbox=False, **options)
                warnings.warn(
                    "Chromium's own sandbox does not start here: allow only hosts you trust", stacklevel=1
                )
            try:
                yield browser
            finally:
                await browser.close()


def _find(chromium: Any) -> str | None:
    if os.path.exists(chromium.executable_path):
        return None  # Playwright's own
    for program in PROGRAMS:
        if path := shutil.which(program):
            return path
    raise ValueError("there is no Chromium or Chrome; install one, or run `playwright install chromium`")
