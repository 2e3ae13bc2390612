"""bench/gpu.py's own logic. `python bench/gpu.py --dry-run` drives the stages themselves."""

import contextlib
import importlib
import json
import os
import select
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import torch

from fastrl.bench import harness, suite
from fastrl.bench.case import Settings
from fastrl.ops import backends

BENCH = Path(__file__).parents[2] / "bench"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the command is for Linux")

TESTS = """
import pytest
each = pytest.mark.parametrize("target", ["cuda", "triton"])
@each
def test_right(target):
    if target == "cuda":
        pytest.skip("not built")
"""
BARE = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "tomli_w", "math_verify", "rich", "pyarrow", "scipy"]))
import fastrl.learner, fastrl.learner.losses, fastrl.cli.bench
"""


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCH)
    module = importlib.import_module("gpu")
    monkeypatch.setattr(module, "WORK", tmp_path / "work")
    monkeypatch.setattr(module, "PREFERENCES", Path(shutil.copy(module.PREFERENCES, tmp_path)))
    return module


@pytest.fixture
def workspace(gpu, tmp_path):
    return gpu.Workspace(tmp_path, tmp_path, os.environ | {"PYTHONPATH": str(BENCH)}, workers=2, dry=False)


def soon(seconds=120):
    return time.monotonic() + seconds


def cases_that_meet_every_target(gpu):
    def case(seconds):
        return {"contenders": {name: {"status": "ok", "seconds": x} for name, x in seconds.items()}}

    times = {"fastrl cuda": 1.1, "fastrl triton": 1.0, "torch.compile": 1.2, "TRL": 2.0, "copy": 0.95}
    cases = {name: case(times) for names in gpu.gpu_targets.CASES.values() for name in names}
    times = {"fastrl cuda bfloat16": 1.0, "fastrl triton bfloat16": 1.0, "transformers bfloat16": 5.0}
    return cases | {gpu.gpu_targets.GENERATION: case(times)}


def run_on(gpu, monkeypatch, name, cases, *args, **statuses):
    """The command on a stand-in for a GPU, with stages that only report."""
    machine = {"gpu": name, "sm": 90, "gib": 80, "cores": 2, "torch": "2", "triton": "3"}
    monkeypatch.setattr(gpu, "describe", lambda dry: machine)
    out = gpu.WORK / "results.json"
    for index, stage in enumerate(gpu.STAGES):

        def report(workspace, deadline, index=index, stage=stage):
            so_far = json.loads(out.read_text())
            assert (so_far["status"], list(so_far["stages"])) == ("unfinished", list(gpu.STAGES)[:index])
            assert deadline < soon(600)
            return {"status": statuses.get(stage, "passed"), "cases": cases}

        monkeypatch.setitem(gpu.STAGES, stage, report)
    return gpu.main([*args, "--only", *gpu.STAGES]), json.loads(out.read_text())


def test_without_a_gpu_it_says_so(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "NEEDED", ("torch",))
    with pytest.raises(SystemExit, match="no GPU, so nothing was run"):
        gpu.main([])
    with pytest.raises(SystemExit, match="2"):
        gpu.main(["--dry-run", "--write-preferences"])
    assert not gpu.WORK.exists()


@pytest.mark.parametrize(("status", "code"), [("passed", 0), ("absent", 0), ("failed", 1), ("timeout", 1)])
def test_the_exit_code_and_the_preferences_follow_the_stages(gpu, monkeypatch, status, code):
    cases, old = cases_that_meet_every_target(gpu), gpu.PREFERENCES.read_text()
    cases["sample"]["contenders"]["fastrl cuda"]["seconds"] = 0.5
    got, results = run_on(gpu, monkeypatch, "an H100", cases, "--write-preferences", sanitizer=status)
    assert (got, results["stages"]["sanitizer"]["status"]) == (code, status)
    measured = dict.fromkeys(tomllib.loads(old), "triton") | {"sample": "cuda"}
    assert tomllib.loads(gpu.PREFERENCES.read_text()) == (tomllib.loads(old) if code else measured)
    assert {target["status"] for target in results["targets"]} == {"met"}


@pytest.mark.parametrize(
    ("case", "contender", "entry", "status"),
    [
        ("logprobs", "copy", {"status": "ok", "seconds": 0.8}, "missed"),
        ("linear-logprobs", "TRL", {"status": "ok", "seconds": 0.9}, "missed"),
        ("generation-standard", "transformers bfloat16", {"status": "ok", "seconds": 4.9}, "missed"),
        ("sample", "FlashInfer", {"status": "ok", "seconds": 0.9}, "missed"),
        ("sample", "FlashInfer", {"status": "absent", "reason": "not installed"}, "absent"),
        ("ppo-loss", "torch.compile", {"status": "disagrees", "seconds": 9}, "unmeasured"),
    ],
)
@pytest.mark.parametrize("name", ["an H100", "an A100"])
def test_targets_bind_on_an_h100(gpu, monkeypatch, name, case, contender, entry, status):
    cases = cases_that_meet_every_target(gpu)
    cases[case]["contenders"][contender] = entry
    code, results = run_on(gpu, monkeypatch, name, cases)
    others = [(x["case"], x["against"], x["status"]) for x in results["targets"] if x["status"] != "met"]
    assert others == [(case, contender, status)]
    assert code == (name == "an H100" and status != "absent")


@pytest.mark.parametrize(("with_vllm", "status"), [(False, "missed"), (True, "met")])
def test_a_step_is_held_to_trl_only_with_vllm(gpu, with_vllm, status):
    figures = {
        "fastrl:job": {"seconds": 1.0, "planned_gib": 10.0, "peak_gib": 11.5},
        "transformers:job": {"seconds": 4.0},
        "TRL:job": {"seconds": 2.5, "with_vllm": with_vllm},
    }
    decode = {"fast": {"over_read": 1.4}, "slow": {"over_read": 1.6}}
    targets = gpu.gpu_targets.check({"steps": {"figures": figures}, "decode": {"figures": decode}}, {})
    assert [target["status"] for target in targets] == ["missed", status, "met", "missed"]


def test_a_deadline_ends_a_job_and_its_children(gpu, workspace):
    source = "from subprocess import *; p = Popen(['sleep', '99'], process_group=0); print(p.pid); p.wait()"
    stuck, late = gpu.Job("stuck", [sys.executable, "-Suc", source]), gpu.Job("late", ["true"])
    gpu.run(workspace, [stuck, late], soon(2))
    assert (stuck.status, late.status) == ("timeout", "timeout")
    with contextlib.suppress(ProcessLookupError):  # already gone
        child = os.pidfd_open(int(stuck.output))
        assert select.select([child], [], [], 30)[0]
        os.close(child)


@pytest.mark.parametrize(
    ("more", "counts"),
    [
        ("", {"cuda": {"skipped": 1}, "triton": {"passed": 1}}),
        (
            "@each\ndef test_wrong(target): assert target == 'cuda'\n"
            "@each\ndef test_crash(target): __import__('os')._exit(3)",
            {
                "cuda": {"skipped": 1, "passed": 1, "unfinished": 1},
                "triton": {"passed": 1, "failed": 1, "unfinished": 1},
            },
        ),
    ],
    ids=["a backend that only skips", "a failure and a crash"],
)
def test_only_a_pass_counts_as_one(gpu, workspace, monkeypatch, more, counts):
    file = workspace.site / "test_some.py"
    file.write_text(TESTS + more)
    monkeypatch.setattr(gpu.gpu_tests, "suite", lambda: [gpu.gpu_tests.Tests(file, name) for name in counts])
    report = gpu.gpu_tests.conformance(workspace, soon())
    assert (report["status"], report["counts"], report["skips"]) == ("failed", counts, {"not built": 1})


@pytest.mark.parametrize(
    ("says", "status"),
    [
        (None, "absent"),
        ("Device not supported", "absent"),
        ("ERROR SUMMARY: 0 errors, RACECHECK SUMMARY: 0 hazards", "passed"),
        ("ERROR SUMMARY: 0 errors, RACECHECK SUMMARY: 1 hazard", "failed"),
        ("ERROR SUMMARY: 2 errors, RACECHECK SUMMARY: 0 hazards", "failed"),
        ("", "failed"),
    ],
)
def test_the_sanitizer_must_say_that_it_found_nothing(gpu, workspace, monkeypatch, says, status):
    monkeypatch.setenv("CUDA_HOME", str(workspace.site))
    monkeypatch.setenv("PATH", str(workspace.site))
    if says is not None:
        program, line = workspace.site / "compute-sanitizer", json.dumps({"test": "t", "outcome": "passed"})
        program.write_text(f"#!/bin/sh\necho '{line}' >\"$FASTRL_OUTCOMES\"\necho '{says}'\n")
        program.chmod(0o755)
    assert gpu.gpu_tests.sanitizer(workspace, soon())["status"] == status


def test_it_names_only_files_and_cases_that_exist(gpu):
    assert [tests.file for tests in gpu.gpu_tests.suite() if not tests.file.exists()] == []
    assert cases_that_meet_every_target(gpu).keys() <= suite.RECIPES.keys()


@pytest.mark.parametrize("name", ["append-kv", "paged-attention"])
def test_the_paged_cases_agree_with_their_peers(name, tmp_path):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if reason := backends.obstacle("triton", device):
        pytest.skip(reason)
    settings = Settings(scratch=tmp_path, device=device, smoke=True)
    entries = harness.run(suite.build(name, settings), settings)["contenders"]
    (peer,) = (entry for entry in entries.values() if entry["role"] == "peer")
    assert (entries["fastrl triton"]["status"], peer["status"]) == ("ok", "ok")
    assert peer["difference"] < 2e-2


def test_the_learner_and_the_benchmarks_import_on_a_bare_machine():
    done = subprocess.run([sys.executable, "-c", BARE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
