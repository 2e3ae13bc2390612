"""The page in a real browser."""

import json
import shutil
from pathlib import Path

import pytest

from fastrl.report import write_report

HOSTILE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- $data \u2028 日本"


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        program = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(program).exists():
            pytest.skip("Chromium is not installed")
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page about some runs. It may log no error, and ask for nothing but itself."""
    page, events = browser.new_page(offline=True), []
    page.set_default_timeout(120_000)
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error.stack))
    page.on("request", lambda request: events.append(request.url))

    def visit(*runs):
        page.goto(write_report(runs, tmp_path / "page.html").as_uri())
        return page

    yield visit
    page.close()
    assert events == [(tmp_path / "page.html").as_uri()]


def contents(page, selector):
    return page.locator(selector).all_text_contents()


def test_runs_are_compared(show, make_run):
    def run(name, scale):
        times = {"step_seconds": 4 * scale, "rollout_seconds": 3, "scoring_seconds": 1, "sync_seconds": 0.5}
        metrics = [
            {"step": i, "reward": scale * (i % 2), "entropy": 1, "own": i, **times} for i in range(1, 42)
        ]
        summary = {"eval_metric": "score", "eval_before": 0.2, "eval_after": 0.4 * scale}
        return make_run(name, metrics, config=f"seed = {2**62 + scale}\nsteps = 41", summary=summary)

    page = show(run("a/0", 1), run("b/0", 2))
    assert contents(page, "#summary tbody td:first-child") == ["a/0", "b/0"]
    assert "20.0% → 80.0%" in contents(page, "#summary tbody tr:last-child td")
    assert contents(page, "#settings-table td") == ["seed", str(2**62 + 1), str(2**62 + 2)]
    assert contents(page, "#phases .bar div")[:4] == ["2 s · 50%", "1 s · 25%", "1 s · 25%", ""]
    assert contents(page, "#phases .other") == ["sync_seconds"] * 2
    assert "kl_coef" in page.text_content("[data-metric=kl]")

    chart = page.locator("[data-metric=reward] svg")
    chart.hover(position={"x": chart.bounding_box()["width"] - 2, "y": 50})
    smooth = sum(0.6**k for k in range(0, 41, 2)) / sum(0.6**k for k in range(41))
    assert page.text_content("#tip") == f"Step 41a/0smoothed {smooth:.3g}1b/0smoothed {2 * smooth:.3g}2"

    page.select_option("#add-metric", "own")
    assert page.locator("[data-metric=own] .trend").count() == 2
    page.uncheck("#summary input >> nth=0")
    assert page.locator("[data-metric=own] .trend").count() == 1


def test_episodes_are_browsed(show, make_run, episode):
    episodes = [
        episode("first", "x", step=1, advantages=0.0),
        episode("ask", "aé", "again", "c", step=2, reward=0.5, advantages=[2, -1, -1, 0], branches=[6]),
        episode("ask", "best", step=2, reward=3, advantages=1.0),
        episode("ask", step=2, reward=None, terminated=False, error="OSError: gone"),
    ]
    page = show(make_run(episodes=episodes))
    assert contents(page, ".tokens") == ["ask", "aé", "again", "c"]
    assert contents(page, ".paid") == ["reward 0", "reward 0.25"]
    assert page.locator(".branch").count() == 1
    page.hover(".action .token >> text=é")
    assert all(text in page.text_content("#tip") for text in ("Log-prob-0.375", "Advantage-1"))

    def shades():
        return page.eval_on_selector_all(".action .token", "all => all.map(t => t.style.background)")

    assert [shade.split()[3] for shade in shades()] == ["0%,", "17%,", "17%,"]
    page.check("[value=advantages]")
    assert [shade.split()[2:4] for shade in shades()[:2]] == [["var(--up)", "62%,"], ["var(--down)", "31%,"]]

    page.select_option("#episode-order", "-1")
    assert contents(page, ".score") == ["3", "0.5", "–"]  # noqa: RUF001
    page.select_option("#episode-kind", "lost")
    assert contents(page, ".error") == ["OSError: gone"]
    page.select_option("#episode-kind", "all")
    page.fill("#episode-search", "FIRST")
    assert contents(page, ".said") == ["x"]


def test_text_stays_text(show, make_run, episode):
    logged = episode(HOSTILE, HOSTILE, error=HOSTILE, extras={HOSTILE: HOSTILE}, answer="\ud800")
    metrics = [{"step": 1, HOSTILE: 1, "__proto__": 2, "constructor": 3}]
    page = show(make_run("<img src=x>", metrics, [logged], f"model = {json.dumps(HOSTILE)}"))
    for name in (HOSTILE, "__proto__", "constructor"):
        page.select_option("#add-metric", name)
    assert contents(page, "figure h3") == [HOSTILE, "__proto__", "constructor"]
    assert contents(page, ".tokens, .error, #settings-table code, dl div:first-child dd") == [HOSTILE] * 5
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert page.is_disabled("[value=advantages]")  # as in the first release, none were logged


def test_a_supervised_run_and_one_that_has_not_begun(show, make_run):
    metrics = [{"step": i, "reward": None, "loss": 1 / i, "step_seconds": 1} for i in (1, 2)]
    page = show(make_run("sft", metrics, config="command = 'sft'"), make_run("new", (), model=None))
    assert contents(page, "figure h3") == ["Loss"]
    assert (contents(page, "#phase-key"), contents(page, "#sample-note")) == (
        ["Update"],
        ["None were logged"],
    )
    assert "0 unfinished" in contents(page, "#summary td")
