"""Serves the labelling page on the loopback interface, to whoever has its secret address."""

import contextlib
import json
import re
import secrets
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

MAX_BODY_BYTES = 256
_FILES = {"": "index.html", "page.css": "page.css", "page.js": "page.js"}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class PageServer(socketserver.ThreadingTCPServer):
    """`state` and `answer` are called with `lock` held."""

    daemon_threads = True
    request_queue_size = 32

    def __init__(
        self, state: Callable[[], Any], answer: Callable[[Any], int], lock: threading.Condition
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.state, self.answer, self.lock = state, answer, lock
        self.root = f"/{secrets.token_hex(16)}/"
        self.url = f"http://127.0.0.1:{self.server_address[1]}{self.root}"
        threading.Thread(target=self.serve_forever, args=[0.2], name="fastrl-page", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = 30

    def do_GET(self) -> None:
        name = self._name()
        if name == "state":
            with self.server.lock:
                state = self.server.state()
            self._send(200, json.dumps(state).encode(), "application/json")
        elif name in _FILES:
            file = Path(__file__).with_name("page") / _FILES[name]
            self._send(200, file.read_bytes(), _TYPES[file.suffix])
        else:
            self._send(403, b"Open the whole address that fastrl printed.")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch(r"[0-9]{1,9}", length) or int(length) > MAX_BODY_BYTES:
            return self._send(413, b"A label is shorter than that.")
        body = self.rfile.read(int(length))
        if self._name() != "label":
            return self._send(403, b"Only the labelling page may do that.")
        try:
            message = json.loads(body)
        except ValueError:
            message = None
        with self.server.lock:  # held for the reply too, or the program could end before the page hears
            status = self.server.answer(message)
            self._send(status, json.dumps(self.server.state()).encode(), "application/json")

    def _name(self) -> str | None:
        """What is asked for; None without the secret, or from another site (even one that resolves here)."""
        host, root = self.headers.get("Host", ""), self.server.root
        allowed = (
            re.fullmatch(r"(127\.0\.0\.1|localhost)(:[0-9]+)?", host)  # any port, for a forwarded one
            and self.headers.get("Origin", f"http://{host}") == f"http://{host}"
            and secrets.compare_digest(self.path[: len(root)].encode(), root.encode())
        )
        return self.path[len(root) :] if allowed else None

    def _send(self, status: int, body: bytes, kind: str = "text/plain") -> None:
        self.send_response(status)
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a tab was closed or reloaded
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass
