"""One episode's page in the browser. The docstrings of its actions are what the model reads."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastrl.envs.tools.chromium import REFUSED
from fastrl.envs.tools.tool import ToolError
from fastrl.user_code.outages import Outage, http_outage

MAX_CONTROLS = 500
TEXT_CHARS = 1000  # of a view, which leaves room for the controls
EXTRACT_CHARS = 1800
LEAVING_SECONDS = 2.0  # for the request of a page that has said it is leaving; a script may call that off
CLOSING_SECONDS = 2.0  # a page that is closed as it turns into an error page may never say that it has
# Chromium's names for a server or a network that is down.
_DOWN = re.compile(
    r"ERR_(CONNECTION_\w+|EMPTY_RESPONSE|TIMED_OUT|ADDRESS_UNREACHABLE|INTERNET_\w+|NETWORK_\w+)"
)

# This event comes at once, whereas Playwright hears of the request only later.
_NOTE_LEAVING = """window.navigation?.addEventListener('navigate', e => {
  if (!e.destination.sameDocument && /^https?:/.test(e.destination.url)) window.fastrlLeaving = true;
})"""
# Its timer fires after any that the page set, with no delay, as it loaded.
_IS_LEAVING = r"""async () => document.readyState != 'complete'
  || await new Promise(done => setTimeout(() => done(!!window.fastrlLeaving), 1))
  || /^\s*0\s*[;,]/.test(document.querySelector('meta[http-equiv=refresh i]')?.content ?? '')"""
# By code points, as Python counts. JavaScript's own slice counts an emoji twice.
_CUT = "const cut = (text, start, end) => [...text.slice(0, 2 * end)].slice(start, end).join('');"
_VIEW = """([most, chars]) => { CUT
  for (const e of document.querySelectorAll('[data-fastrl]')) delete e.dataset.fastrl;
  for (const e of document.querySelectorAll('[target=_blank]')) e.target = '_self';
  const all = 'a[href], button, input, textarea, select, summary, [role=button], [onclick]';
  const shown = [...document.querySelectorAll(all)].filter(e => e.checkVisibility());
  const controls = shown.slice(0, most).map((e, i) => {
    e.dataset.fastrl = i + 1;
    const label = e.ariaLabel || e.labels?.[0]?.innerText || e.innerText || e.placeholder
      || (e.type == 'submit' && e.value) || e.name || e.title || '';
    const kind = e.localName == 'a' ? 'link' : e.localName == 'input' ? e.type + ' input' : e.localName;
    return [kind, cut(String(label).trim().replace(/\\s+/g, ' '), 0, 60)];
  });
  const text = cut(document.body?.innerText ?? '', 0, chars + 1);
  return [cut(document.title, 0, 100), text, controls, shown.length];
}""".replace("CUT", _CUT)
_EXTRACT = """(found, [start, end]) => { CUT
  const texts = found.map(e => e.matches('input, textarea, select') ? e.value : e.innerText ?? e.textContent);
  return found.length ? cut(texts.join('\\n'), start, end) : null;
}""".replace("CUT", _CUT)


class PageOutage(Outage):
    def __init__(self, request: Any, cause: Outage) -> None:
        # A form that was posted may have been acted on, and is not sent twice.
        super().__init__(str(cause), cause.retry_after if request.method == "GET" else math.inf)
        self.url: str = request.url


class Tab:
    def __init__(self, chromium: Callable[[], Awaitable[Any]], hosts: list[str]) -> None:
        self.lock = asyncio.Lock()
        self._chromium = chromium
        self._hosts = hosts
        self._context: Any = None
        self._page: Any = None
        self._labels: list[str] = []
        self._failure: ToolError | PageOutage | None = None  # why the page's last navigation failed
        self._awaited: Any = None  # the request of a navigation that has had no response yet
        self._closed = False
        self.unanswered: tuple[object, str] | None = None  # the action that met an outage, and its URL

    @property
    def awaited_url(self) -> str | None:
        return self._awaited and self._awaited.url

    def check_browser(self, starts_afresh: bool) -> None:
        """The page and the cookies of an episode die with the browser, through no fault of the model."""
        if self._context and not self._context.browser.is_connected() and not starts_afresh:
            raise Outage("the browser has died, and the page with it", math.inf)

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
            await self._context.add_init_script(_NOTE_LEAVING)
        if not self._page or self._page.is_closed():
            self._page = await self._context.new_page()
            self._page.on("request", self._note_request)
            self._page.on("response", self._note_response)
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
        found, start = self._open_page().locator(f"css={selector}"), max(start, 0)
        text = await self._read(lambda: found.evaluate_all(_EXTRACT, [start, start + EXTRACT_CHARS + 1]))
        if text is None:
            raise ToolError(f"nothing matches {selector!r}")
        return _part(text, start, EXTRACT_CHARS)

    async def close_page(self) -> None:
        page, self._page, self._failure, self._awaited = self._page, None, None, None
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
        if not await self._read(found.count):
            raise ToolError(f"the page has no element {element!r}")
        return found

    def _is_navigation(self, request: Any) -> bool:
        from playwright.async_api import Error

        with contextlib.suppress(Error):  # a popup's first request has no frame
            return request.is_navigation_request() and request.frame is (self._page and self._page.main_frame)
        return False

    def _note_request(self, request: Any) -> None:
        if self._is_navigation(request):
            self._awaited = request

    def _note_response(self, response: Any) -> None:
        if self._is_navigation(response.request):
            self._awaited = None if self._awaited is response.request else self._awaited
            if outage := http_outage(
                response.url[:200], response.status, response.headers.get("retry-after")
            ):
                self._failure = PageOutage(response.request, outage)

    def _note_failure(self, request: Any) -> None:
        self._awaited = None if self._awaited is request else self._awaited
        if not self._is_navigation(request) or "ERR_ABORTED" in request.failure or self._failure:
            return
        reason = f"only these hosts are allowed: {', '.join(self._hosts)}"
        message = (
            f"cannot open {request.url[:200]}: {reason if REFUSED in request.failure else request.failure}"
        )
        down = _DOWN.search(request.failure)
        self._failure = (
            PageOutage(request, Outage(message)) if down else ToolError(f"{message}. No page is open now.")
        )

    @contextlib.asynccontextmanager
    async def _navigating(self) -> AsyncIterator[None]:
        from playwright.async_api import Error

        self._failure = None
        try:
            yield
        except Error as error:
            if not self._failure and not _overtaken(error):
                raise

    async def _read(self, read: Callable[[], Awaitable[Any]]) -> Any:
        """From the page at which redirects by scripts and by meta tags have come to rest."""
        from playwright.async_api import Error

        page, since, url = self._open_page(), time.monotonic(), ""
        while not (failure := self._failure):
            try:
                await page.wait_for_load_state()
                await asyncio.sleep(0.02)  # for a redirect from setTimeout(..., 0)
                leaving = await page.evaluate(_IS_LEAVING)
                if self._awaited or page.url != url:
                    since, url = time.monotonic(), page.url
                if not (self._awaited or self._failure) and (
                    not leaving or time.monotonic() > since + LEAVING_SECONDS
                ):
                    if leaving:
                        await page.evaluate("delete window.fastrlLeaving")
                    result = await read()
                    if not self._failure:
                        return result
            except Error as error:
                if not self._failure and not _overtaken(error):
                    raise
        await self.close_page()  # Chromium's error page, still loading, would interrupt the next action
        raise failure

    async def _view(self) -> str:
        page = self._open_page()
        title, text, controls, total = await self._read(
            lambda: page.evaluate(_VIEW, [MAX_CONTROLS, TEXT_CHARS])
        )
        self._labels = [label.casefold() for _, label in controls]
        listed = [f"[{number}] {kind}: {label}" for number, (kind, label) in enumerate(controls, 1)]
        listed += [f"[{total - len(controls)} more controls]"] if total > len(controls) else []
        return "\n".join([f"{title} ({page.url[:200]})".lstrip(), _part(text, 0, TEXT_CHARS), *listed])


def _overtaken(error: Any) -> bool:
    """Whether Playwright failed only because the page went on to another."""
    return bool(re.search("context was destroyed|interrupted by another navigation", error.message))


def _part(text: str, start: int, size: int) -> str:
    return text if len(text) <= size else f"{text[:size]}\n[more: extract with start={start + size}]"


async def _close(page_or_context: Any) -> None:
    with contextlib.suppress(Exception):  # it may be gone already, with the browser
        if page_or_context:
            await asyncio.wait_for(page_or_context.close(), CLOSING_SECONDS)
