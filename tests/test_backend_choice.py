"""Which backend runs an op, and the check before a GPU kernel's first use."""

import contextlib
import tomllib
import types
import warnings
from pathlib import Path

import pytest
import torch

from fastrl import ops
from fastrl.cli import main
from fastrl.ops import backends
from fastrl.ops.backends import cpu, reference
from fastrl.ops.self_check import PROBLEMS


@pytest.fixture
def fake_gpu(monkeypatch):
    """The CPU kernels, standing in for both GPU backends. Returns each stand-in, for a test to break."""
    names = ["obstacle", "logprobs_forward", "logprobs_backward"]
    fakes = {b: types.SimpleNamespace(**{n: getattr(cpu, n) for n in names}) for b in ("cuda", "triton")}
    candidates = backends.candidates
    monkeypatch.setattr(backends, "kernels", fakes.__getitem__)
    monkeypatch.setattr(backends, "candidates", lambda op, device: candidates(op, "cuda"))
    monkeypatch.setattr(backends, "_resolved", {})
    return fakes


def wrong_forward(*args):
    cpu.logprobs_forward(*args)
    args[2].add_(0.5)


def wrong_backward(*args):
    cpu.logprobs_backward(*args)
    args[6].neg_()


def fails_to_launch(*args):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize("preferred", ["cuda", "triton"])
def test_the_table_decides(fake_gpu, monkeypatch, tmp_path, preferred):
    monkeypatch.setattr(backends, "PREFERENCES", tmp_path / "preferences.toml")
    backends.PREFERENCES.write_text(f'logprobs = "{preferred}"')
    assert backends.choose("logprobs", None, torch.zeros(1)) == preferred


def test_the_table_covers_every_op_that_has_two_backends():
    table = tomllib.loads(backends.PREFERENCES.read_text())
    assert table.keys() == PROBLEMS.keys() - {*backends.TRITON_OPS}
    assert set(table.values()) <= {"cuda", "triton"}


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("logprobs_forward", wrong_forward),
        ("logprobs_backward", wrong_backward),
        ("logprobs_forward", fails_to_launch),
    ],
)
def test_a_wrong_kernel_warns_once_and_falls_back(fake_gpu, kernel, fault):
    for fake in fake_gpu.values():
        setattr(fake, kernel, fault)
    logits, tokens = torch.randn(2, 9), torch.tensor([1, 8])
    with pytest.warns(RuntimeWarning, match="failed its self-check"), torch.inference_mode():
        result = ops.logprobs(logits, tokens)
    torch.testing.assert_close(result, logits.log_softmax(1)[[0, 1], tokens])
    with warnings.catch_warnings(action="error"):
        assert backends.choose("logprobs", None, logits) == "reference"
    with pytest.raises(RuntimeError, match="failed its self-check"):
        ops.logprobs(logits, tokens, backend="cuda")


def test_the_other_gpu_backend_comes_before_the_reference(fake_gpu):
    first, second = backends.candidates("logprobs", "cuda")
    fake_gpu[first].logprobs_forward = wrong_forward
    with pytest.warns(RuntimeWarning, match=f"the {first} kernel failed"):
        assert backends.choose("logprobs", None, torch.zeros(1)) == second


def test_a_missing_backend_is_not_passed_over_in_silence(fake_gpu):
    first, second = backends.candidates("logprobs", "cuda")
    fake_gpu[first].obstacle = lambda device: "it was not built"
    with pytest.warns(RuntimeWarning, match=f"using the {second} kernels, as it was not built"):
        backends.choose("logprobs", None, torch.zeros(1))
    assert backends.chosen() == {"logprobs": second}


def test_a_backend_is_probed_on_the_inputs_own_device(fake_gpu, monkeypatch):
    current, probed = [], []
    monkeypatch.setattr(torch.cuda, "device", lambda on: contextlib.nullcontext(current.append(on.index)))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)  # so that no kernel is run
    fake_gpu["cuda"].obstacle = lambda kind: probed.extend(current)
    backends.choose("logprobs", "cuda", types.SimpleNamespace(device=torch.device("cuda:1"), dtype=None))
    assert probed == [1]


def test_a_kernel_that_is_wrong_only_for_a_models_heads_is_not_used(fake_gpu):
    def forward(q, *args, summaries):
        cpu.tree_attention_forward(q, *args)
        args[4].mul_(1 if q.shape[1:] == (2, 64) else 2)

    fake_gpu["reference"] = reference
    fake_gpu["triton"].tree_attention_forward = forward
    fake_gpu["triton"].tree_attention_backward = lambda *args, summaries: cpu.tree_attention_backward(*args)
    assert backends.choose("tree_attention", None, torch.zeros(1)) == "triton"
    with pytest.warns(RuntimeWarning, match="failed its self-check"):
        assert backends.choose("tree_attention", None, torch.zeros(1), heads=(6, 2, 16)) == "reference"


def test_a_sampler_that_is_wrong_only_for_a_large_vocabulary_is_not_used(fake_gpu):
    def sample(logits, *args):
        cpu.sample(logits, *args)
        args[3].clamp_(max=4095)

    fake_gpu["reference"], fake_gpu["cuda"].sample, fake_gpu["triton"].sample = reference, sample, cpu.sample
    with pytest.warns(RuntimeWarning, match="failed its self-check"):
        assert backends.choose("sample", None, torch.zeros(1)) == "triton"


def test_the_check_runs_once_and_leaves_the_generator_alone(fake_gpu):
    rows = []
    fake_gpu["cuda"].logprobs_forward = lambda *args: (
        rows.append(args[2].numel()),
        cpu.logprobs_forward(*args),
    )
    state = torch.get_rng_state()
    for _ in range(2):
        ops.logprobs(torch.zeros(5, 9), torch.zeros(5, dtype=torch.long), backend="cuda")
    assert rows == [3, 5, 5]
    assert torch.equal(state, torch.get_rng_state())


def test_the_first_use_may_be_inside_a_checkpoint(fake_gpu):
    logits = torch.zeros(1, 4, requires_grad=True)
    logp = torch.utils.checkpoint.checkpoint(ops.logprobs, logits, torch.tensor([0]), use_reentrant=False)
    logp.sum().backward()
    torch.testing.assert_close(logits.grad, torch.tensor([[0.75, -0.25, -0.25, -0.25]]))


def test_the_doctor_reports_each_instruction_set(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert all(f"{level}: 7 ops pass" in report for level in cpu.instruction_sets())


def test_the_doctor_finds_a_wrong_kernel(monkeypatch, capsys):
    right = cpu.gae
    monkeypatch.setattr(cpu, "gae", lambda *args: (right(*args), args[5].add_(1)))
    assert main(["doctor"]) == 1
    assert "fault: gae on baseline" in capsys.readouterr().out


def test_the_kernels_folder_does_not_shadow_the_package_that_transformers_needs():
    assert not (Path(__file__).parents[1] / "kernels" / "__init__.py").exists()
