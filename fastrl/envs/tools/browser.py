"""A web browser as four tools. Episodes share one Chromium; each has its own page and cookies."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib.util
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, Self

from fastrl.envs.tools.chromium import checked_hosts, confined_chromium
from fastrl.envs.tools.connection import Connection
from fastrl.envs.tools.tab import PageOutage, Tab
from fastrl.envs.tools.tool import Tool, ToolError, tool
from fastrl.envs.tools.waiting import in_background
from fastrl.user_code.outages import Outage

ACTIONS_AT_ONCE = 8


class Browser:
    """The tools navigate, click, type and extract, on `hosts` only. An action has `timeout` seconds."""

    def __init__(self, hosts: Iterable[str], *, timeout: float = 20.0, executable: str | None = None) -> None:
        self._hosts = checked_hosts(hosts)
        if not 0 < timeout < math.inf:
            raise ValueError("Browser: timeout must be positive and finite")
        if not importlib.util.find_spec("playwright"):
            raise ValueError("the browser tool needs Playwright: pip install '.[browser]'")
        self._timeout = timeout
        self._turns = asyncio.Semaphore(ACTIONS_AT_ONCE)
        self._connection = Connection("the browser", lambda: confined_chromium(self._hosts, executable))

    @contextlib.contextmanager
    def episode(self) -> Iterator[list[Tool]]:
        tab = Tab(self._chromium, self._hosts)
        # The clock starts when an action gets its turn, so the toolbox's is switched off.
        actions = [
            tool(action, timeout=math.inf) for action in (tab.navigate, tab.click, tab.type, tab.extract)
        ]
        try:
            yield [dataclasses.replace(a, function=functools.partial(self._act, tab, a)) for a in actions]
        finally:
            in_background(tab.close)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _chromium(self) -> Any:
        if not (chromium := await self._connection.get()).is_connected():
            self._connection.discard(chromium)
        return await self._connection.get()

    async def _act(self, tab: Tab, action: Tool, /, **arguments: Any) -> str:
        from playwright.async_api import Error

        request = action.name, arguments
        try:
            async with self._turns, tab.lock:
                tab.check_browser(starts_afresh=action.name == "navigate")
                await self._chromium()  # starting it again is not the page's time
                async with asyncio.timeout(self._timeout):
                    # The page on which a click met an outage is gone, so it is the link that is tried again.
                    again, tab.unanswered = tab.unanswered, None
                    return await (
                        tab.navigate(again[1]) if again and again[0] == request else action(**arguments)
                    )
        except PageOutage as outage:
            tab.unanswered = request, outage.url
            raise
        except TimeoutError:
            waited = tab.awaited_url
            await tab.close_page()  # it may be stuck in a script
            if waited:
                raise Outage(f"{waited[:200]} did not answer in {self._timeout:g} s", math.inf) from None
            raise ToolError(f"timed out after {self._timeout:g} s; the page was closed") from None
        except Error as error:
            tab.check_browser(starts_afresh=False)
            raise ToolError(re.sub(r"^\w+\.\w+: (Error: )?", "", error.message.partition("\n")[0])) from None
