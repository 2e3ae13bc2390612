import http.server
import json
import threading

import pytest

from fastrl.user_code import outages


@pytest.fixture
def pauses(monkeypatch):
    """The seconds of each wait for a service, which takes no time."""
    monkeypatch.setattr(outages, "_sleep", (pauses := []).append)
    return pauses


@pytest.fixture
def call():
    """Makes one call as a model would write it."""

    def call(toolbox, name, /, **arguments):
        [result] = toolbox.run(f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>")
        return result

    return call


class Site(http.server.ThreadingHTTPServer):
    """Serves `pages`, where a value that starts with "->" redirects, and counts every connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.pages = {}
        self.paths = []
        self.failures = []  # the status and the Retry-After header of the next responses
        self.connections = 0

    def verify_request(self, *_):
        self.connections += 1
        return True


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.server.failures and "favicon" not in self.path:
            status, retry_after = self.server.failures.pop(0)
            self.send_response(status)
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            return self.wfile.write(b"failed")
        page = self.server.pages.get(self.path.partition("?")[0], "nothing here")
        self.send_response(302 if page.startswith("->") else 200)
        self.send_header(
            *(
                ("Location", page[2:])
                if page.startswith("->")
                else ("Content-Type", "text/html; charset=utf-8")
            )
        )
        self.end_headers()
        self.wfile.write(page.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def sites():
    """Two servers on the loopback interface."""
    servers = Site(), Site()
    for server in servers:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()
