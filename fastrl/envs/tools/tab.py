"""One episode's page in the browser. The docstrings of its actions are what the model reads."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastrl.envs.tools.chromium import REFUSED
from fastrl.envs.tools.tool import ToolError

MAX_CONTROLS = 500
TEXT_CHARS = 1000  # of a view, which leaves room for the controls
EXTRACT_CHARS = 1800

_VIEW = """([most, chars]) => {
  for (const e of document.querySelectorAll('[data-fastrl]')) delete e.dataset.fastrl;
  for (const e of document.querySelectorAll('[target=_blank]')) e.target = '_self';
  const all = 'a[href], button, input, textarea, select, summary, [role=button], [onclick]';
  const shown = [...document.querySelectorAll(all)].filter(e => e.checkVisibility()).slice(0, most);
  const controls = shown.map((e, i) => {
    e.dataset.fastrl = i + 1;
    const label = e.ariaLabel || e.labels?.[0]?.innerText || e.innerText || e.placeholder
      || (e.type == 'submit' && e.value) || e.name || e.title || '';
    const kind = e.localName == 'a' ? 'link' : e.localName == 'input' ? e.type + ' input' : e.localName;
    return [kind, String(label).trim().replace(/\\s+/g, ' ').slice(0, 60)];
  });
  return [document.title.slice(0, 100), (document.body?.innerText ?? '').slice(0, chars + 1), controls];
}"""
_EXTRACT = """(found, [start, end]) =>
  found.map(e => e.matches('input, textarea, select') ? e.value : e.innerText ?? e.textContent)
    .join('\\n').slice(start, end)"""


class Tab:
    def __init__(self, chromium: Callable[[], Awaitable[Any]], hosts: list[str]) -> None:
        self.lock = asyncio.Lock()
        self._chromium = chromium
        self._hosts = hosts
        self._context: Any = None
        self._page: Any = None
        self._labels: list[str] = []
        self._failure: str | None = None  # why the page's last navigation failed
        self._closed = False

    async def navigate(self, url: str) -> str:
        """Open a web page. Returns its text and its numbered links and controls."""
        if not re.match(r"https?://", url := url.strip(), re.I):
            raise ToolError("the URL must begin with http:// or https://")
        if self._closed:
            raise ToolError("this episode has ended")
        chromium = await self._chromium()
        if not self._context or self._context.browser is not chromium:
            self._page = None
            self._context = await chromium.new_context(accept_downloads=False, service_workers="block")
            self._context.set_default_timeout(0)  # the browser has one clock for a whole action
        if not self._page or self._page.is_closed():
            self._page = await self._context.new_page()
            self._page.on("requestfailed", self._note_failure)
            self._page.on("popup", _close)
            self._page.on("crash", _close)
        async with self._navigating():
            await self._page.goto(url)
        return await self._view()

    async def click(self, element: str) -> str:
        """Click a link or control, given its number, its text or a CSS selector."""
        found = await self._find(element)
        async with self._navigating():
            await found.click()
        return await self._view()

    async def type(self, element: str, text: str, submit: bool = False) -> str:
        """Fill in a field, given its number, its label or a CSS selector. With submit, press Enter."""
        found = await self._find(element)
        async with self._navigating():
            if await found.evaluate("e => e.localName") == "select":
                await found.select_option(text)
            else:
                await found.fill(text)
            if submit:
                await found.press("Enter")
        return await self._view()

    async def extract(self, selector: str = "body", start: int = 0) -> str:
        """Read the text of all that a CSS selector matches, from character `start` on."""
        found = self._open_page().locator(f"css={selector}")
        if not await found.count():
            raise ToolError(f"nothing matches {selector!r}")
        start = max(start, 0)
        text = await found.evaluate_all(_EXTRACT, [start, start + EXTRACT_CHARS + 1])
        return _part(text, start, EXTRACT_CHARS)

    async def close_page(self) -> None:
        page, self._page = self._page, None
        await _close(page)

    async def close(self) -> None:
        self._closed = True
        async with self.lock:
            self._page = None
            await _close(self._context)

    def _open_page(self) -> Any:
        if not self._page or self._page.is_closed():
            raise ToolError("no page is open; navigate to one first")
        return self._page

    async def _find(self, element: str) -> Any:
        page, label = self._open_page(), element.strip().casefold()
        if number := re.fullmatch(r"\[?([0-9]+)\]?", label):
            selector = f'[data-fastrl="{number[1]}"]'
        elif label in self._labels:
            selector = f'[data-fastrl="{self._labels.index(label) + 1}"]'
        else:
            selector = element
        found = page.locator(f"css={selector}").filter(visible=True).first
        if not await found.count():
            raise ToolError(f"the page has no element {element!r}")
        return found

    def _note_failure(self, request: Any) -> None:
        from playwright.async_api import Error

        with contextlib.suppress(Error):  # a popup's first request has no frame
            ours = request.is_navigation_request() and request.frame.page is self._page
            if not ours or request.frame.parent_frame or "ERR_ABORTED" in request.failure:
                return
            reason = f"only these hosts are allowed: {', '.join(self._hosts)}"
            reason = reason if REFUSED in request.failure else request.failure
            self._failure = f"cannot open {request.url[:200]}: {reason}"

    @contextlib.asynccontextmanager
    async def _navigating(self) -> AsyncIterator[None]:
        from playwright.async_api import Error

        self._failure = None
        try:
            yield
            await self._page.wait_for_load_state()
        except Error:
            if not self._failure:
                raise
        if self._failure:
            await self.close_page()  # Chromium's error page, still loading, would interrupt the next action
            raise ToolError(f"{self._failure}. No page is open now.")

    async def _view(self) -> str:
        page = self._open_page()
        title, text, controls = await page.evaluate(_VIEW, [MAX_CONTROLS, TEXT_CHARS])
        self._labels = [label.casefold() for _, label in controls]
        listed = (f"[{number}] {kind}: {label}" for number, (kind, label) in enumerate(controls, 1))
        return "\n".join([f"{title} ({page.url[:200]})".lstrip(), _part(text, 0, TEXT_CHARS), *listed])


def _part(text: str, start: int, size: int) -> str:
    return text if len(text) <= size else f"{text[:size]}\n[more: extract with start={start + size}]"


async def _close(page_or_context: Any) -> None:
    with contextlib.suppress(Exception):  # it may be gone already, with the browser
        if page_or_context:
            await page_or_context.close()
