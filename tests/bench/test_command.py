import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fastrl.bench import suite
from fastrl.cli import main

ROOT = Path(__file__).parents[2]
SLOW_TO_LOAD = ["torch.compile", "TorchRL", "verl", "transformers"]
# The op cases must run where only torch is installed.
BARE = """
import sys
sys.modules.update(dict.fromkeys(["rich", "pydantic", "psutil", "math_verify", "trl"]))
from fastrl.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "results.json"
    without = [f"--without={name}" for name in SLOW_TO_LOAD]
    arguments = ["bench", "ops", "scale-ppo-loss*", "--smoke", f"--out={path}", *without]
    done = subprocess.run([sys.executable, "-c", BARE, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return path


@pytest.fixture
def checkout(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_a_smoke_run_times_every_op_and_names_what_is_missing(smoke):
    cases = json.loads(smoke.read_text())["cases"]
    assert list(cases) == suite.select(["ops", "scale-ppo-loss*"])
    assert all(case["contenders"]["fastrl"]["status"] == "ok" and case["limit"] for case in cases.values())
    assert cases["logprobs"]["contenders"]["TRL"]["status"] == "absent"
    assert cases["ppo-loss"]["contenders"]["eager PyTorch"]["difference"] < 1e-5
    assert cases["linear-logprobs"]["contenders"]["matmul + log-softmax"]["difference"] < 1e-4
    assert "[2, 40]" in cases["scale-ppo-loss-10x-length"]["description"]


def test_an_unknown_case_is_named(capsys, monkeypatch):
    monkeypatch.delenv("FASTRL_TRACEBACK", raising=False)
    assert main(["bench", "logprob"]) == 1
    assert "no case or group 'logprob'" in capsys.readouterr().err


@pytest.mark.usefixtures("checkout")
def test_the_report_fills_the_page_and_keeps_its_text(smoke, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    from bench import plots, report

    monkeypatch.setattr(
        plots.Figure, "savefig", lambda _, path, **__: path.touch()
    )  # rendering takes seconds
    page = Path(shutil.copy(ROOT / "docs/performance.md", tmp_path))
    monkeypatch.setattr(sys, "argv", ["report", str(smoke), str(page)])
    report.main()
    text = page.read_text()
    assert all(part in text for part in ("## Method", "smoke run", "no figure for TRL", "not run"))
    assert sorted(path.name for path in (tmp_path / "plots").iterdir()) == ["ops.png", "scaling.png"]
    report.main()
    assert page.read_text() == text


@pytest.mark.usefixtures("checkout")
def test_a_target_is_held_against_the_fastest_rival_that_agrees():
    from bench.targets import TARGETS, Target

    def entry(seconds, peak_bytes, status="ok"):
        return {"seconds": seconds, "peak_bytes": peak_bytes, "status": status}

    contenders = {
        "fastrl": entry(2, 50),
        "fastrl int8": entry(1, 10),
        "a, small": entry(9, 60),
        "a, large": entry(8, 100),
        "b": entry(1, 1, "disagrees"),
    }
    result = {"contenders": contenders}
    assert Target("", ("a", "b"), 4).judge(result) == (True, "4.00x a, large")
    assert not Target("", ("a", "b"), 4.1).judge(result).met
    assert Target("", ("a",), 2, figure="peak_bytes").judge(result) == (True, "50.0% of a, large")
    assert Target("", ("b",), 0.1).judge(result) == (False, "no figure for b")
    assert {target.case for target in TARGETS} <= suite.RECIPES.keys()


@pytest.mark.usefixtures("checkout")
def test_the_report_names_the_cpu_of_each_case_and_keeps_the_other_cpus_cases(smoke, tmp_path):
    pytest.importorskip("matplotlib")
    from bench import report

    saved = json.loads(smoke.read_text())
    newer = {"gae": saved["cases"]["gae"] | {"date": "9999"}}
    other = tmp_path / "other.json"
    other.write_text(json.dumps({"machine": saved["machine"] | {"cpu": "Abacus"}, "cases": newer}))
    both = report.gather([other, smoke])
    assert both["cases"].keys() == saved["cases"].keys()
    letter = re.search("CPU (.): Abacus", report.setting(both))[1]
    assert f"| {letter} " in report.comparison(both, [report.Row("Advantages", "gae", ("fastrl",))])
    rows = [report.Row("The loss", "ppo-loss", ("eager PyTorch",)), report.Row("Absent", "logprobs")]
    *_, only = table = report.comparison(both, rows).splitlines()
    ratio = both["cases"]["ppo-loss"]["contenders"]["eager PyTorch"]["ratio"]
    assert len(table) == 3
    assert f"| {letter} " not in only
    assert float(only.split("**")[1].removesuffix("x")) == pytest.approx(ratio, rel=0.01, abs=0.01)


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    ("ours", "theirs", "shown"),
    [
        ({"status": "ok", "seconds": 1}, {"status": "ok", "seconds": 2}, "A: 9.00x TRL; B: 2.00x TRL"),
        ({"status": "failed"}, {"status": "ok", "seconds": 9}, "A: 9.00x TRL; B: fastrl failed"),
        ({"status": "disagrees"}, {"status": "absent"}, "A: 9.00x TRL; B: fastrl disagrees"),
        ({"status": "ok", "seconds": 1}, {"status": "absent"}, None),
    ],
)
def test_a_target_is_met_only_if_no_cpu_misses_it(smoke, ours, theirs, shown):
    pytest.importorskip("matplotlib")
    from bench import report

    machine = json.loads(smoke.read_text())["machine"]
    passing = {"fastrl": {"status": "ok", "seconds": 1}, "TRL": {"status": "ok", "seconds": 9}}
    runs = [
        ("training-512", {"machine": machine | {"cpu": cpu}, "contenders": contenders})
        for cpu, contenders in [("One", passing), ("Two", {"fastrl": ours, "TRL": theirs})]
    ]
    rows = [line for line in report.missed({"runs": runs}).splitlines() if "`training-512`" in line]
    assert [row.split("|")[3].strip() for row in rows] == ([shown] if shown else [])
