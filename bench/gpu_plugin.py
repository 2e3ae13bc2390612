"""A pytest plugin that runs one backend's tests, and writes each outcome at once, so a kill loses none."""

import json
import os
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", help="cuda, triton, or default for the tests that name none")
    parser.addoption("--part", default="0/1", help="I/N runs every Nth test from the Ith")


def _record(**line: Any) -> None:
    with open(os.environ["FASTRL_OUTCOMES"], "a") as file:
        print(json.dumps(line), file=file)


def _backend(item: Any) -> str:
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if "growth" in params:
        return str(params["growth"][0])
    return str(params.get("target", "triton" if item.path.parent.name == "triton_kernels" else "default"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    part, parts = map(int, config.option.part.split("/"))
    items[:] = [item for item in items if _backend(item) == config.option.backend][part::parts]
    for item in items:
        _record(test=item.nodeid, outcome="unfinished")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _report(report)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _report(report)


def _report(report: Any) -> None:
    cause = report.longrepr
    reason = cause[2] if isinstance(cause, tuple) else getattr(cause, "reprcrash", None) or cause or ""
    _record(test=report.nodeid, outcome=report.outcome, reason=str(reason)[:500].removeprefix("Skipped: "))
