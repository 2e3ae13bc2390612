"""The ops as part of a process: imports, threads and forks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import OPS, each_op, example, run_python


def large(name, device="cpu"):
    """Enough work for the kernels to split it between threads."""
    if "logprobs" in name:
        return example(name, device, rows=4, steps=9, vocab=9001)
    return example(name, device, rows=67, steps=2001, vocab=9001)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@each_op
def test_results_do_not_depend_on_the_thread_count(cpu_level, set_threads, name):
    case, results = large(name), []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(case.run("cpu"))
    # Matrix products go to torch's BLAS, which makes no such promise.
    tolerance = {"atol": 1e-5, "rtol": 1e-5} if name.startswith("linear") else {"atol": 0, "rtol": 0}
    torch.testing.assert_close(results[1:], results[:1] * 2, **tolerance)


def test_python_threads_can_call_ops_at_once(target, set_threads):
    if target.emulated or target.name == "reference":
        pytest.skip("only real kernels release the GIL and keep scratch memory")
    set_threads(2)
    cases = [large(name, target.device) for name in OPS for _ in range(2)]
    expected = [case.run(target.name) for case in cases]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda case: case.run(target.name), cases * 2))
    torch.testing.assert_close(actual, expected * 2)


FORK = """
import os, signal, torch
from fastrl import ops

torch.set_num_threads(2)
logits, tokens = torch.randn(64, 30_000), torch.randint(30_000, (64,))

def run():
    scores = ops.logprobs(logits, tokens), ops.sample(logits, seed=0)[0], ops.discounted_returns(logits)[:, 0]
    return [x.tolist() for x in (*scores, ops.ppo_loss(logits, logits, logits).loss)]

expected = run()
if os.fork() == 0:
    signal.alarm(60)  # OpenMP's threads are gone, and waiting for them would hang
    os._exit(0 if run() == expected else 1)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_can_call_ops():
    assert run_python(FORK).strip() == "0"


FIRST_USE = """
import sys, warnings, torch

before = set(sys.modules)
from fastrl import ops

ops.logprobs(torch.zeros(1, 3, requires_grad=True), torch.tensor([0])).sum().backward()
new = set(sys.modules) - before
print(*sorted({name.split(".")[0] for name in new} - sys.stdlib_module_names - {"torch"}))
print(*sorted(new & {"torch._dynamo", "torch._inductor"}))

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        ops.logprobs(torch.zeros(1, 3, dtype=torch.float64), torch.tensor([0]))
print(*(warning.message for warning in caught), sep="\\n")
"""


@pytest.fixture(scope="module")
def first_use():
    return run_python(FIRST_USE).splitlines()


def test_nothing_heavy_is_imported_but_torch(first_use):
    assert first_use[:2] == ["fastrl", ""]


def test_a_fallback_warns_once_and_says_why(first_use):
    (warning,) = first_use[2:]
    assert "logprobs falls back" in warning
    assert "float64" in warning
