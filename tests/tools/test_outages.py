import email.utils
import errno
import importlib
import socket
import threading
import time
import urllib.request

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrl.envs import ChatEnv, Partner, Reward, Tools
from fastrl.envs.tools import Outage, Toolbox, ToolError
from fastrl.rewards import FunctionJudge, Pair, RewardError, RewardJudge
from fastrl.rewards.scoring import Scorer
from fastrl.types import Problem
from fastrl.user_code import outages

CALL = '{"name": "fetch", "arguments": {}}'


def getter(library, url, timeout=60):
    if library != "urllib":
        pytest.importorskip(library)

    def fetch():
        if library == "urllib":
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(url, timeout=timeout) as response:
                return response.read().decode()
        module = importlib.import_module(library)
        client = module.Session() if library == "requests" else module.Client(trust_env=False)
        with client:
            direct = {"proxies": {"http": ""}} if library == "requests" else {}
            response = client.get(url, timeout=timeout, **direct)
        response.raise_for_status()
        return response.text

    return fetch


@pytest.mark.parametrize("library", ["urllib", "requests", "httpx"])
def test_a_tools_service_is_waited_for_and_its_refusal_is_shown(library, sites, pauses):
    site, _ = sites
    site.pages["/"] = "fine"
    box = Toolbox([getter(library, site.url)], timeout=60)
    site.failures[:] = [(429, "7"), (503, None)]
    assert box.run(CALL)[0].content == "fine"
    assert 7.25 <= pauses[0] <= 7.5
    assert 0.5 <= pauses[1] <= 1

    for failures, outage, waits in [
        ([(502, None)] * 6, True, 5),
        ([(429, "3600")], True, 0),
        ([(404, None)], False, 0),
    ]:
        site.failures[:], pauses[:] = failures, []
        [result] = box.run(CALL)
        assert (result.ok, result.outage, len(pauses), site.failures) == (False, outage, waits, [])

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = getter(library, f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert Toolbox([nobody], timeout=60).run(CALL)[0].outage


HALF_A_REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nfine"


@pytest.mark.parametrize("library", ["urllib", "requests", "httpx"])
@pytest.mark.parametrize("sent", [b"", HALF_A_REPLY], ids=["nothing", "half"])
@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_service_that_falls_silent_or_hangs_up_is_out(library, sent, hangs_up, monkeypatch):
    monkeypatch.setattr(outages, "PAUSES", ())
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with server.accept()[0] as connection:
                connection.recv(9999)
                connection.sendall(sent)
                if not hangs_up:
                    connection.recv(1)

        fetch = getter(library, f"http://127.0.0.1:{server.getsockname()[1]}", 60 if hangs_up else 0.2)
        threading.Thread(target=serve, daemon=True).start()
        assert Toolbox([fetch], timeout=60).run(CALL)[0].outage


@pytest.mark.parametrize(
    ("error", "outage"),
    [
        (OSError(errno.EHOSTUNREACH, "No route to host"), True),
        (TimeoutError("the query is too slow"), False),
        (FileNotFoundError(errno.ENOENT, "No such file"), False),
    ],
)
def test_only_the_networks_errors_are_outages(error, outage, pauses):
    def fetch():
        raise error

    assert Toolbox([fetch]).run(CALL)[0].outage == outage


def test_a_tool_error_is_for_the_model_whatever_caused_it(pauses):
    def fetch():
        raise ToolError("that host is down") from ConnectionRefusedError()

    assert (Toolbox([fetch]).run(CALL)[0].outage, pauses) == (False, [])


def test_an_outage_never_becomes_an_observation(pauses):
    def fetch():
        raise Outage("down")

    chat = ChatEnv().append_transform(Tools(fetch))
    chat.reset(problem=Problem("p"))
    with pytest.raises(Outage, match="tool fetch: down"):
        chat.step(CALL)
    with pytest.raises(Outage, match="tool fetch: down"):  # as an environment with a toolbox of its own
        outages.strictly(lambda: Toolbox([fetch]).run(CALL)[0].content)


def flaky(result, failures):
    faults = [ConnectionResetError("gone")] * failures

    async def function(*_):
        if faults:
            raise faults.pop()
        return result

    return function


def chat_step(transform):
    chat = ChatEnv().append_transform(transform)
    chat.reset(problem=Problem("p"))
    return chat.step("x")


@pytest.mark.parametrize(
    ("result", "use", "error"),
    [
        ([1], lambda f: Scorer([f]).score([Problem("p")], ["a"], [[]]).total[0], RewardError),
        (1, lambda f: FunctionJudge(f).compare([Pair("p", "a", "b")])[0], RewardError),
        ([1, 0], lambda f: RewardJudge(f).compare([Pair("p", "a", "b")])[0], RewardError),
        (1, lambda f: chat_step(Reward(f))[1], ConnectionResetError),
        ("1", lambda f: int(chat_step(Partner(f))[0][-1]["content"]), ConnectionResetError),
    ],
)
def test_rewards_judges_and_partners_are_asked_again(result, use, error, pauses):
    assert use(flaky(result, 5)) == 1
    with pytest.raises(error, match="gone"):
        use(flaky(result, 6))


def test_retry_after_may_be_a_date():
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert 900 < outages.http_outage("it", 503, date).retry_after <= 1000


WORDS = ["Sun,", "06", "Nov", "1994", "08:49:37", "GMT", "-1", "9" * 30, "1.5", "+9999", "²", "nan", ".", ":"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(WORDS), max_size=7).map(" ".join))
def test_any_retry_after_is_a_wait(header):
    assert outages.http_outage("it", 429, header).retry_after >= 0
