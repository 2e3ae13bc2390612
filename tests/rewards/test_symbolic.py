import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastrl.rewards import math_reward, symbolic

ROOT = Path(__file__).parents[2]


def test_an_endless_check_is_wrong_and_leaves_nothing_running(monkeypatch):
    assert math_reward([r"\boxed{\sqrt{49}}"], [7]) == [1.0]
    worker = symbolic._checker._process
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(symbolic, "TIMEOUT_SECONDS", 0.5)
        assert pool.submit(math_reward, [r"\boxed{9^{9^{9^{9}}}}"] * 20, [7] * 20).result() == [0.0] * 20
    assert worker.returncode is not None
    assert math_reward([r"\boxed{\sqrt{64}}"], [8]) == [1.0]


def test_time_that_the_worker_waits_for_a_processor_does_not_count():
    checker = symbolic._checker
    checker.check("1", "1", 5)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(checker.check, r"\sin^2 x + \cos^2 x + y", "y + 1", 2)
        time.sleep(0.01)
        checker._process.send_signal(signal.SIGSTOP)
        time.sleep(2.1)
        checker._process.send_signal(signal.SIGCONT)
        assert reply.result()


def test_threads_get_their_own_replies():
    with ThreadPoolExecutor(4) as pool:
        rewards = pool.map(lambda n: math_reward([rf"\boxed{{{n}^2}}"], [n * n + n % 2])[0], range(20))
    assert list(rewards) == [1.0, 0.0] * 10


def test_model_text_is_not_run(tmp_path):
    code = f"open('{tmp_path}/ran','w')"
    texts = [
        rf"\boxed{{{form % code}}}" for form in ["%s", r"\text{%s}=1", r"f(\text{%s})", r"\variable{%s}"]
    ]
    assert math_reward(texts, ["x=2"] * 4) == [0.0] * 4
    assert not list(tmp_path.iterdir())


def test_sympy_refuses_code_in_the_worker(monkeypatch):
    import sympy
    from sympy.parsing import sympy_parser

    from fastrl.rewards.symbolic_worker import forbid_evaluation

    monkeypatch.setattr(sympy_parser, "stringify_expr", sympy_parser.stringify_expr)  # to be restored
    forbid_evaluation()
    assert sympy.sympify("-2.5") == -2.5
    with pytest.raises(ValueError, match="refusing"):
        sympy.sympify("len('abc')")


def test_a_script_without_a_main_guard_runs_once_and_takes_its_worker_along(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from fastrl.rewards import math_reward\n"
        "print(math_reward(['$2^3$'], ['4+4']), 'sympy' in sys.modules)\n"
    )
    # The worker shares this stderr, so the call would not return while it lived.
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, timeout=60)
    assert (result.stdout.strip(), result.stderr) == (b"[1.0] False", b"")


def test_a_broken_install_is_an_error_and_not_a_wrong_answer(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="math-verify did not start"):
        symbolic.Checker().check("1", "1", 5)
