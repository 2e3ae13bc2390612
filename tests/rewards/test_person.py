import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from fastrl.rewards import Pair, PersonJudge, Remembering

MARKUP = "<img src=x onerror='window.ran=1'></div><script>window.ran=1</script>\n  **&amp;**"
PAIRS = [Pair(f"question {i}", f"good {i}", f"bad {i}") for i in range(4)]
PROGRAM = """
import signal, sys
from fastrl.rewards import Pair, load_judge
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
judge = load_judge("person", labels=sys.argv[1])
print(judge.compare([Pair(f"question {i}", f"good {i}", f"bad {i}") for i in range(4)]), judge.queries)
"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=60_000)
    with api.sync_playwright() as playwright:
        program = shutil.which("chromium") or playwright.chromium.executable_path
        if not os.path.exists(program):
            pytest.skip("Chromium is not installed")
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def labels(tmp_path):
    return tmp_path / "labels.jsonl"


@pytest.fixture
def person():
    person = PersonJudge()
    yield person
    person.close()


@pytest.fixture
def ask(person, labels):
    with ThreadPoolExecutor() as pool:
        yield lambda pairs: pool.submit(Remembering(person, labels).compare, pairs)
        person.close()


@pytest.fixture
def start(labels):
    started = []

    def start():
        command = [sys.executable, "-c", PROGRAM, labels]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1], started[-1].stderr.readline().split()[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def records(labels):
    return [json.loads(line) for line in labels.read_text().splitlines()]


def see(page, selector, text):
    from playwright.sync_api import expect

    expect(page.locator(selector)).to_contain_text(text)


def prefer(page, number, word):
    """Presses the key for the side that shows `word`, and returns that side."""
    see(page, "#prompt", f"question {number}")
    side = "Left" if word in page.inner_text("#left") else "Right"
    page.keyboard.press(f"Arrow{side}")
    return side


def request(url, name, body=None, **headers):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.hostname, parts.port)
    connection.request("GET" if body is None else "POST", parts.path + name, body, headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def current(url):
    while not (pair := json.loads(request(url, "state")[1])["pair"]):
        pass
    return pair


def test_keys_reloads_and_a_second_batch(page, person, ask, labels):
    page.goto(person.url)
    see(page, "#notice", "Waiting")
    result = ask(PAIRS)
    sides = [prefer(page, 0, "good")]
    see(page, "#count", "Pair 2 of 4")
    assert len(records(labels)) == 1
    before = page.inner_text("#left")
    page.reload()
    see(page, "#left", before.split("\n")[-1])
    page.evaluate("dispatchEvent(new KeyboardEvent('keydown', {key: 't', repeat: true}))")
    page.keyboard.press("Alt+t")
    sides.append(prefer(page, 1, "bad"))
    see(page, "#prompt", "question 2")
    page.keyboard.press("t")
    see(page, "#prompt", "question 3")
    page.click("text=Skip")
    assert result.result(60) == [1, 0, 0.5, None]
    assert [r["left"] for r in records(labels)[:2]] == [
        "chosen" if s == "Left" else "rejected" for s in sides
    ]
    see(page, "#notice", "Waiting")

    conversation = [{"role": "assistant", "content": MARKUP}, {"role": MARKUP, "content": "more"}]
    result = ask([*PAIRS, Pair(MARKUP, conversation, MARKUP)])
    see(page, "#count", "Pair 1 of 1")
    assert sorted(page.locator(".text").all_text_contents()) == [MARKUP] * 3 + ["more"]
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("window.ran") is None
    page.keyboard.press("s")
    assert result.result(60) == [1, 0, 0.5, None, None]


def test_a_tab_that_is_behind_cannot_label_the_next_pair(page, person, ask, labels):
    result = ask(PAIRS[:2])
    current(person.url)
    behind = page.context.new_page()
    behind.add_init_script("window.setTimeout = () => {}")  # as in a tab that the browser has put to sleep
    behind.goto(person.url)
    see(behind, "#prompt", "question 0")
    page.goto(person.url)
    prefer(page, 0, "good")
    see(page, "#prompt", "question 1")
    prefer(behind, 0, "bad")
    see(behind, "#notice", "judged already")
    assert len(records(labels)) == 1
    prefer(behind, 1, "good")
    assert result.result(60) == [1, 1]


def test_a_kill_and_a_ctrl_c_lose_nothing(page, start, labels):
    for number, ending in enumerate([signal.SIGKILL, signal.SIGINT]):
        process, url = start()
        page.goto(url)
        see(page, "#count", f"Pair 1 of {4 - number}")
        prefer(page, number, "bad")
        see(page, "#count", "Pair 2")
        process.send_signal(ending)
        assert process.wait(60) == -ending
        see(page, "#notice", "stopped")
    process, url = start()
    page.goto(url)
    prefer(page, 2, "good")
    prefer(page, 3, "good")
    assert process.communicate(timeout=60)[0] == "[0.0, 0.0, 1.0, 1.0] 2\n"
    assert [r["source"] for r in records(labels)] == ["person"] * 4


def test_only_the_page_itself_is_answered(person, ask, labels):
    ask(PAIRS)
    url = person.url
    label = json.dumps({"id": current(url)["id"], "choice": "left"})
    no_secret = f"http://{urlsplit(url).netloc}/{'0' * 32}/"
    for name, body in [("", None), ("state", None), ("label", label)]:
        assert request(no_secret, name, body)[0] == 403
        assert request(url, name, body, Host="other.invalid")[0] == 403
        assert request(url, name, body, Origin="http://other.invalid")[0] == 403
        assert request(url, name, body, Origin="null")[0] == 403
    assert request(url, "../server.py")[0] == 403
    for body in ["{", "[]", '{"choice": []}', label.replace("left", "both")]:
        assert request(url, "label", body)[0] == 400
    assert request(url, "label", "", **{"Content-Length": "100000"})[0] == 413
    assert records(labels) == []
    assert [request(url, "label", label)[0] for _ in range(2)] == [200, 409]
    assert urlsplit(url).hostname == person._server.server_address[0] == "127.0.0.1"


def test_sides_are_random_and_recorded(person, ask, labels):
    result = ask([Pair(str(i), "a", "b") for i in range(40)])
    on_the_left = []
    for _ in range(40):
        pair = current(person.url)
        on_the_left.append(pair["left"][0]["text"])
        request(person.url, "label", json.dumps({"id": pair["id"], "choice": "right"}))
    assert result.result(60) == [float(text == "b") for text in on_the_left]
    assert [record[record["left"]] for record in records(labels)] == on_the_left
    assert set(on_the_left) == {"a", "b"}


def test_a_label_that_cannot_be_saved_stops_the_run(person, ask, labels):
    result = ask(PAIRS)
    pair = current(person.url)
    labels.unlink()
    labels.mkdir()
    status, state = request(person.url, "label", json.dumps({"id": pair["id"], "choice": "tie"}))
    assert (status, json.loads(state)["pair"]) == (500, pair)
    with pytest.raises(IsADirectoryError):
        result.result(60)
