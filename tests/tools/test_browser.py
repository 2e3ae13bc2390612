import shutil
import socket
import time

import pytest

from fastrl.envs.tools import Browser, Toolbox, by_name
from fastrl.envs.tools.chromium import PROGRAMS
from fastrl.envs.tools.waiting import call_within

pytest.importorskip("playwright")
pytestmark = pytest.mark.filterwarnings("ignore:Chromium's own sandbox")


@pytest.fixture(scope="module")
def browser(sites):
    if not any(map(shutil.which, PROGRAMS)):
        pytest.skip("Chromium is not installed")
    with Browser([sites[0].host], timeout=120) as browser:
        yield browser


@pytest.fixture(scope="module")
def box(browser):
    with Toolbox([browser]) as box:
        yield box


def test_navigate_click_type_extract(box, sites, call):
    site, _ = sites
    site.pages |= {
        "/": "->/home",
        "/home": '<title>Shop</title><p>Welcome</p><a hidden href="/no">no</a>'
        '<a href="/form" target=_blank>Order</a>',
        "/form": '<form action="/done"><input name=q placeholder=Fruit>'
        "<select name=n><option>1<option>2</select></form>",
        "/done": f"<li>pear<li>plum</li><p>{'x' * 3000}END</p>",
    }
    assert [s["function"]["name"] for s in box.schemas] == ["navigate", "click", "type", "extract"]
    view = call(box, "navigate", url=site.url).content
    assert view == f"Shop ({site.url}/home)\nWelcome\n\nOrder\n[1] link: Order"
    assert "no element" in call(box, "click", element=7).content
    assert "[1] text input: Fruit" in call(box, "click", element="order").content
    assert call(box, "type", element="select", text="2").ok
    assert "pear" in call(box, "type", element=1, text="a'b\"", submit=True).content
    assert "/done?q=a%27b%22&n=2" in site.paths
    assert call(box, "extract", selector="li").content == "pear\nplum"
    assert call(box, "extract", selector="p").content.endswith("start=1800]")
    assert call(box, "extract", selector="p", start=1800).content == "x" * 1200 + "END"
    assert not call(box, "extract", selector="<<").ok


@pytest.mark.parametrize(
    "page",
    [
        "<script>location = '/target'</script>",
        "<script>onload = () => location.href = '/target'</script>",
        "<script>onload = () => setTimeout(() => location.replace('/target'))</script>",
        "<meta http-equiv=Refresh content='0; url=/target'>",
    ],
)
def test_redirects_by_the_page_are_followed(box, sites, call, page):
    site, _ = sites
    site.pages |= {"/first": page.replace("target", "second"), "/second": page, "/target": "landed"}
    site.pages["/link"] = "<a href=/first>go</a>"
    assert call(box, "navigate", url=f"{site.url}/first").content == f"({site.url}/target)\nlanded"
    assert call(box, "navigate", url=f"{site.url}/link").ok
    assert call(box, "click", element="go").content == f"({site.url}/target)\nlanded"


def test_a_cut_is_marked_and_the_parts_join_up(box, sites, call):
    site, _ = sites
    text = "a" + "😀" * 1500 + "é" * 2000
    site.pages |= {"/long": f"<p>{text}</p>", "/many": "<button></button>" * 503}
    part, read = call(box, "navigate", url=f"{site.url}/long").content.partition("\n")[2], ""
    while "[more:" in part:
        shown, _, start = part.rpartition("\n[more: extract with start=")
        read, part = read + shown, call(box, "extract", start=int(start[:-1])).content
    assert read + part == text
    assert call(box, "navigate", url=f"{site.url}/many").content.endswith("[cut off]")


def test_a_site_that_is_busy_or_down_is_never_shown(box, sites, call, pauses):
    site, _ = sites
    site.pages |= {
        "/shop": "<a href=/item>go</a><form method=post><button>buy</button></form>",
        "/item": "pear",
    }
    site.failures[:] = [(429, "2")]
    assert "buy" in call(box, "navigate", url=f"{site.url}/shop").content
    site.failures[:] = [(503, None), (502, None)]
    assert "pear" in call(box, "click", element="go").content
    assert (len(pauses), int(pauses[0])) == (3, 2)

    assert call(box, "navigate", url=f"{site.url}/shop").ok
    site.failures[:] = [(503, None)]
    assert call(box, "click", element="buy").outage  # a form is not posted twice
    site.failures[:] = [(429, "3600")]
    assert call(box, "navigate", url=f"{site.url}/shop").outage
    site.failures[:] = [(404, None)]
    assert (call(box, "navigate", url=f"{site.url}/shop").ok, len(pauses)) == (True, 3)


def test_other_hosts_are_not_opened(box, sites, call, tmp_path):
    site, other = sites
    site.pages |= {"/hop": "->/leave", "/leave": f"->{other.url}/", "/links": '<a href="/hop">go</a>'}
    for url in (other.url, f"{site.url}/hop", f"http://{site.host}@{other.host}/"):
        result = call(box, "navigate", url=url)
        assert not result.ok
        assert f"only these hosts are allowed: {site.host}" in result.content
    assert call(box, "navigate", url=f"{site.url}/links").ok
    assert "only these hosts" in call(box, "click", element="go").content
    assert other.connections == 0

    (secret := tmp_path / "notes.txt").write_text("private words")
    for url in (secret.as_uri(), f"view-source:{secret.as_uri()}", "chrome://version", "javascript:1"):
        assert "must begin with http" in call(box, "navigate", url=url).content
    site.pages |= {"/file": f'<a href="{secret.as_uri()}">go</a>', "/to-file": f"->{secret.as_uri()}"}
    assert not call(box, "navigate", url=f"{site.url}/to-file").ok
    assert call(box, "navigate", url=f"{site.url}/file").ok
    assert "private words" not in call(box, "click", element="go").content


def test_a_page_cannot_reach_other_hosts(box, sites, call):
    site, other = sites
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        site.pages["/leave"] = f"->{other.url}/"
        site.pages["/busy"] = f"""
            <link rel=preconnect href="{other.url}"><img src="{other.url}/i"><img src="/leave">
            <iframe src="{other.url}/f"></iframe><script src="{other.url}/s"></script><p></p><script>
            const popup = window.open("{other.url}/p");
            const urls = "stun:127.0.0.1:{udp.getsockname()[1]}";
            const rtc = new RTCPeerConnection({{iceServers: [{{urls}}]}});
            rtc.createDataChannel(""); rtc.setLocalDescription();
            const script = 'fetch("{other.url}/w").finally(() => postMessage(1))';
            const worker = new Worker(URL.createObjectURL(new Blob([script])));
            Promise.allSettled([
              fetch("{other.url}/x"), fetch("/leave"),
              new Promise(done => worker.onmessage = done),
              new Promise(done => new WebSocket("ws://{other.host}/").onclose = done),
              new Promise(done => rtc.onicegatheringstatechange = () => setTimeout(done, 300)),
              new Promise(done => setInterval(() => popup.closed && done(), 50)),
            ]).then(() => document.querySelector("p").innerText = "tried");
            </script>"""
        assert call(box, "navigate", url=f"{site.url}/busy").ok
        deadline = time.monotonic() + 60
        while call(box, "extract", selector="p").content != "tried":
            assert time.monotonic() < deadline
            time.sleep(0.2)
        assert other.connections == 0
        with pytest.raises(BlockingIOError):
            udp.recv(100)


def test_episodes_are_apart_and_a_stuck_page_is_closed(browser, box, sites, call, monkeypatch):
    site, _ = sites
    site.pages["/visits"] = (
        "<script>document.write('visit ' + (localStorage.n = +(localStorage.n ?? 0) + 1))</script>"
    )
    site.pages["/stuck"] = "<script>for (;;);</script>"
    url = f"{site.url}/visits"
    assert "visit 1" in call(box, "navigate", url=url).content
    with Toolbox([browser]) as second:
        assert "no page is open" in call(second, "extract").content
        assert "visit 1" in call(second, "navigate", url=url).content
        with monkeypatch.context() as patch:
            patch.setattr(browser, "_timeout", 0.5)
            assert "timed out" in call(second, "navigate", url=f"{site.url}/stuck").content
    assert "visit 2" in call(box, "navigate", url=url).content
    chromium = call_within(60, browser._chromium)
    deadline = time.monotonic() + 60
    while len(chromium.contexts) > 1:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_browser_that_died_is_replaced(browser, box, sites, call):
    call_within(60, call_within(60, browser._chromium).close)
    result = call(box, "extract")
    assert (result.ok, result.outage) == (False, True)
    assert "nothing here" in call(box, "navigate", url=f"{sites[0].url}/missing").content


@pytest.mark.parametrize("hosts", ["*", "a;b", "http://example.org", "10.0.0.0/8", "<local>", "a,,b"])
def test_only_hosts_go_into_the_allow_list(hosts):
    with pytest.raises(ValueError, match="is not a host"):
        by_name(f"browser:{hosts}")
