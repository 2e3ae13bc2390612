import os
import runpy
import shlex
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastrl.envs.tools import MCP, Toolbox, by_name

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
        assert not call(box, "add", a=1, b=1).ok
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
