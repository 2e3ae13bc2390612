import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastrl.envs.tools import Python, Toolbox, by_name

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap and seccomp are Linux's")


@pytest.fixture(scope="module")
def box():
    try:
        return Toolbox([Python(timeout=120, memory_mb=512)])
    except ValueError as error:
        if shutil.which("bwrap") and "namespace" not in str(error) and "not permitted" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("print('é'); 6 * 7", "é\n42"),
        ("x = 1", "(no output)"),
        ("import numpy; print(numpy.arange(4).sum()); exit()", "6"),
        ("open('a', 'w').write('kept'); print(open('a').read())", "kept"),
        ("import threading; threading.Thread(target=print, args=[1]).start()", "1"),
    ],
)
def test_output(box, call, code, output):
    result = call(box, "python", code=code)
    assert (result.content, result.ok) == (output, True)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('x' * 9000)\n1 / 0", "line 2: ZeroDivisionError"),
        ("def", "SyntaxError"),
        ("input()", "EOFError"),
        ("bytearray(2**30)", "MemoryError"),
        ("while True: print('x' * 999)", "stopped after printing"),
        ("import os; os.fork()", "PermissionError"),
        ("import sys, subprocess; subprocess.run([sys.executable, '-V'])", "PermissionError"),
        ("for n in 'abc': open(n, 'wb').write(bytes(30 * 2**20))", "No space left"),
        ("open('/a', 'w')", "Read-only"),
        ("import site, sys; open(sys.path[-1] + '/a', 'w')", "Read-only"),
    ],
)
def test_errors_and_limits(box, call, code, message):
    result = call(box, "python", code=code)
    assert not result.ok
    assert message in result.content


@pytest.mark.parametrize("isolated", [True, False])
@pytest.mark.parametrize(
    "code", ["while True: pass", "import os, time; os.close(1); os.close(2); time.sleep(999)"]
)
def test_time_limit(box, call, code, isolated):
    assert "timed out" in call(Toolbox([Python(timeout=0.2, isolated=isolated)]), "python", code=code).content


def test_isolation_hides_what_an_unisolated_run_sees(box, call, sites, tmp_path, monkeypatch):
    (file := tmp_path / "notes.txt").write_text("private words")
    read = f"print(open({str(file)!r}).read())"
    connect = f"import socket; s = socket.create_connection({sites[0].server_address})"
    connect += "; s.send(b'GET /\\n\\n'); s.recv(9)"
    assert "FileNotFoundError" in call(box, "python", code=read).content
    assert "FileNotFoundError" in call(box, "python", code=f"open({__file__!r})").content
    assert "ConnectionRefusedError" in call(box, "python", code=connect).content
    assert sites[0].connections == 0
    monkeypatch.setenv("MY_SETTING", "1")
    assert "MY_SETTING" not in call(box, "python", code="import os; os.environ").content

    unisolated = Toolbox([Python(timeout=120, isolated=False)])
    assert call(unisolated, "python", code=read).content == "private words"
    assert call(unisolated, "python", code=connect).ok
    assert sites[0].connections == 1


def test_calls_at_once_share_nothing(box, call):
    code = "import os; seen = os.path.exists('a'); open('a', 'w'); print({}, seen)"
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda n: call(box, "python", code=code.format(n)).content, range(6)))
    assert outputs == [f"{n} False" for n in range(6)]


def test_refuses_without_isolation(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"not installed.*python:unisolated"):
        by_name("python")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no user namespaces >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(ValueError, match="no user namespaces"):
        by_name("python")
    assert Toolbox(by_name("python:unisolated")).schemas[0]["function"]["name"] == "python"
