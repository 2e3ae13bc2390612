import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import settings as budget
from hypothesis import strategies as st

from fastrl.bench import harness, report, results
from fastrl.bench.calls import Calls
from fastrl.bench.case import Absent, Case, Contender, Settings, skip


class Scripted:
    def __init__(self, name, times, log, value=1.0):
        self.name, self.times, self.log, self.value = name, iter(times), log, value

    def warm_up(self):
        return {"x": [self.value, 2.0]}

    def turn(self):
        self.log.append(self.name)
        seconds = next(self.times)
        if isinstance(seconds, BaseException):
            raise seconds
        return seconds

    def finish(self):
        self.log.append(f"{self.name} finished")
        return 2**21


def scripted(name, role, times, log=None, value=1.0, **work):
    return Contender(name, role, lambda: Scripted(name, times, [] if log is None else log, value), **work)


def run(*contenders, patience=math.inf, **settings):
    return harness.run(Case("", list(contenders), 3, patience), Settings(scratch=None, **settings))


def test_contenders_take_turns_and_are_compared_by_median():
    log = []
    result = run(scripted("a", "fastrl", [1, 9, 2], log), scripted("b", "peer", [6, 5, 70], log))
    assert log == [*"ababab", "a finished", "b finished"]
    assert [(e["seconds"], e["ratio"]) for e in result["contenders"].values()] == [(2, 1), (6, 3)]
    assert not results.faults(result)


@pytest.mark.parametrize(("rounds", "turns"), [(None, [3, 1]), (2, [2, 2])])
def test_a_slow_peer_sits_out_unless_rounds_are_given(rounds, turns):
    result = run(scripted("a", "fastrl", [9] * 3), scripted("b", "peer", [9] * 3), patience=5, rounds=rounds)
    assert [len(entry["samples"]) for entry in result["contenders"].values()] == turns


def test_the_limit_is_the_best_probe_of_the_slower_resource():
    probes = [("mm", 5, "flops"), ("dnn", 3, "flops"), ("sum", 4, "bytes"), ("dot", 2, "bytes")]
    limits = [scripted(name, "limit", [seconds] * 3, **{unit: 1}) for name, seconds, unit in probes]
    result = run(scripted("a", "fastrl", [6] * 3), *limits)
    assert (result["limit"], result["contenders"]["a"]["share_of_limit"]) == ("dnn", 0.5)


def test_no_contender_is_dropped_in_silence():
    def absent():
        raise Absent("b is not installed")

    result = run(
        scripted("a", "fastrl", [1] * 3),
        Contender("b", "peer", absent),
        Contender("c", "compiled", skip("too long")),
        scripted("d", "peer", [1, RuntimeError("broke")]),
        scripted("e", "peer", [1] * 3),
        without=("E",),
    )
    assert [e["status"] for e in result["contenders"].values()] == [
        "ok",
        "absent",
        "skipped",
        "failed",
        "skipped",
    ]
    assert "seconds" not in result["contenders"]["d"]
    assert all(reason in report.case_table(result) for reason in ("not installed", "too long", "broke"))
    assert not results.faults(result)


@pytest.mark.parametrize("value", [1.01, math.nan])
def test_a_disagreement_is_a_fault(value):
    result = run(scripted("a", "fastrl", [1] * 3), scripted("b", "peer", [1] * 3, value=value))
    assert [fault[:11] for fault in results.faults(result)] == ["b disagrees"]
    assert "b (disagrees)" in report.case_table(json.loads(json.dumps(result, allow_nan=False)))


def test_a_failure_of_fastrl_is_a_fault():
    assert results.faults(run(scripted("a", "fastrl", [ValueError("no")]))) == ["a failed: ValueError: no"]


def test_an_interrupt_stops_every_contender():
    log = []
    with pytest.raises(KeyboardInterrupt):
        run(scripted("a", "fastrl", [KeyboardInterrupt()], log), scripted("b", "peer", [1], log))
    assert log == ["a", "a finished", "b finished"]


@pytest.mark.parametrize("outputs", [{}, {"y": [1, 2]}, {"x": [1]}, {"x": [1000, 2001]}])
def test_outputs_that_cannot_be_compared_or_unequal_tokens_disagree(outputs):
    assert harness.difference(outputs, {"x": [1000, 2000]}) == math.inf


@budget(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats(1, 100), min_size=1, max_size=5), st.floats(0, 10))
def test_difference_is_the_largest_error_over_the_largest_value(values, error):
    gap = harness.difference({"x": [values[0] - error, *values[1:]]}, {"x": values})
    assert gap == pytest.approx(error / max(values), abs=1e-5)


def test_an_op_is_charged_the_memory_that_it_touches_and_not_its_inputs():
    held = torch.ones(2**24)
    calls = Calls(lambda: (held[: 2**23] + 1).sum(), "cpu")
    calls.turn()
    if calls.finish() is None:
        pytest.skip("this system does not report peak memory")
    assert calls.finish() == pytest.approx(2**25, rel=0.25)


def test_results_merge_by_case_and_only_on_one_machine(tmp_path):
    path = tmp_path / "new" / "results.json"
    results.merge(path, {"threads": 2}, {"a": {"run": 1}, "b": {"run": 1}})
    results.merge(path, {"threads": 2}, {"b": {"run": 2}})
    with pytest.raises(ValueError, match="threads = 2, not 4"):
        results.merge(path, {"threads": 4}, {"a": {"run": 3}})
    assert results.read(path)["cases"] == {"a": {"run": 1}, "b": {"run": 2}}


@pytest.mark.parametrize("text", ["notes", "[]", '{"cases": {}}'])
def test_another_file_is_not_overwritten(tmp_path, text):
    (path := tmp_path / "mine.json").write_text(text)
    with pytest.raises(ValueError, match="not a results file"):
        results.merge(path, {}, {})
    assert path.read_text() == text
