import http.server
import json
import os
import runpy
import shlex
import signal
import socket
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastrl.envs.tools import MCP, Toolbox, by_name, toolbox

pytest.importorskip("mcp")
SERVER = str(Path(__file__).with_name("little_server.py"))


def check(server, call):
    box = Toolbox([server], timeout=120)
    add = box.schemas[0]["function"]
    assert (add["name"], add["description"], add["parameters"]["required"]) == (
        "add",
        "Add two numbers.",
        ["a", "b"],
    )
    assert not call(box, "add", a="one").ok
    assert "timed out" in call(Toolbox([server], timeout=0.1), "wait", name="x").content
    with ThreadPoolExecutor(8) as pool:
        sums = pool.map(lambda n: call(Toolbox([server], timeout=120), "add", a=n, b=100).content, range(8))
    assert list(sums) == [str(n + 100) for n in range(8)]
    return box


def test_stdio_and_a_server_that_dies(call):
    [server] = by_name(f"mcp:{shlex.join([sys.executable, SERVER])}")
    with server:
        box = check(server, call)
        first = int(call(box, "process_id").content)
        os.kill(first, signal.SIGKILL)
        result = call(box, "add", a=1, b=1)
        assert (result.ok, result.outage) == (False, True)
        second = int(call(box, "process_id").content)
        assert second != first
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)
    assert "closed" in call(box, "add", a=1, b=1).content


def test_streamable_http(call):
    import uvicorn

    app = runpy.run_path(SERVER)["server"].streamable_http_app()
    web = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=web.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with MCP(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp") as server:
                check(server, call)
        finally:
            web.should_exit = True
            thread.join()


@pytest.mark.parametrize("command", ["/no/such/program", [sys.executable, "-Sc", "pass"], " "])
def test_a_server_that_does_not_start(command):
    with pytest.raises(ValueError, match="did not start"):
        MCP(command)


class Mock(http.server.ThreadingHTTPServer):
    """Streamable HTTP with sessions, as specified on 2025-06-18. `failures` meet the next calls."""

    request_queue_size = 64

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), MockHandler)
        self.sessions, self.failures, self.calls, self.unknown_session = set(), [], 0, 404
        self.awake = threading.Event()
        self.awake.set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, *_):
        pass

    def stop(self):
        self.awake.set()
        self.shutdown()
        self.server_close()


class MockHandler(http.server.BaseHTTPRequestHandler):
    def reply(self, status, body=None, **headers):
        data = json.dumps(body).encode() if body else b""
        self.send_response(status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(data)} | headers
        ).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.reply(405)

    do_DELETE = do_GET

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server, session, method = self.server, self.headers["Mcp-Session-Id"], message["method"]
        envelope = {"jsonrpc": "2.0", "id": message.get("id")}
        server.awake.wait()
        if method == "initialize":
            server.sessions.add(session := uuid.uuid4().hex)
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "mock", "version": "1"}}
            result = {"protocolVersion": "2025-06-18", **about}
            return self.reply(200, envelope | {"result": result}, Mcp_Session_Id=session)
        if session not in server.sessions:
            error = {"code": -32000, "message": "No valid session ID"}
            return self.reply(server.unknown_session if session else 400, envelope | {"error": error})
        if "id" not in message:
            return self.reply(202)
        if method == "tools/list":
            tools = [{"name": "write"}, {"name": "read", "annotations": {"readOnlyHint": True}}]
            tools = [tool | {"inputSchema": {"type": "object"}} for tool in tools]
            return self.reply(200, envelope | {"result": {"tools": tools}})
        server.calls += 1
        match server.failures.pop(0) if server.failures else None:
            case None:
                self.reply(200, envelope | {"result": {"content": [{"type": "text", "text": "done"}]}})
            case "bad arguments":
                self.reply(200, envelope | {"error": {"code": -32602, "message": "bad arguments"}})
            case int(status):
                self.reply(status, Retry_After=3)
            case "hang up":
                pass

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    server = Mock()
    with MCP(f"http://127.0.0.1:{server.server_port}/mcp") as server.client:
        server.box = Toolbox([server.client], timeout=120)
        yield server
    server.stop()


@pytest.mark.parametrize("status", [404, 400])
def test_an_expired_session_is_replaced_once_for_all_episodes(mock, call, pauses, status):
    mock.unknown_session = status
    mock.sessions.clear()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: call(mock.box, "write").content, range(16))) == ["done"] * 16
    assert (len(mock.sessions), mock.calls, pauses) == (1, 16, [])


def test_what_is_retried_what_is_lost_and_what_the_model_sees(mock, call, pauses):
    for name, failures, ok, outage, calls in [
        ("write", [429, 503], True, False, 3),
        ("write", [503] * 6, False, True, 6),
        ("write", [401], False, True, 1),
        ("write", ["hang up"], False, True, 1),  # it may have been carried out
        ("read", ["hang up"], True, False, 2),
        ("write", ["bad arguments"], False, False, 1),
    ]:
        mock.failures, mock.calls = failures, 0
        result = call(mock.box, name)
        assert (result.ok, result.outage, mock.calls) == (ok, outage, calls), result
    assert pauses[0] >= 3
    assert len(mock.sessions) == 1


def test_a_server_that_hangs_goes_down_and_comes_back(mock, call, pauses, monkeypatch):
    monkeypatch.setattr(toolbox, "PROBE_SECONDS", 0.1)
    mock.awake.clear()
    assert call(Toolbox([mock.client], timeout=0.1), "write").outage
    mock.stop()
    assert (call(mock.box, "write").outage, len(pauses)) == (True, 5)
    again = Mock(mock.server_port)
    try:
        assert call(mock.box, "write").content == "done"
    finally:
        again.stop()
